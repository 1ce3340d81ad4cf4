//! A server that works through its requests in order, even those whose callers have given up.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// It takes `each` milliseconds for one request.
fn in_order(each: u64) -> impl Fn(&Call, u64) -> Step {
    let busy_until = Mutex::new(0);
    move |_, now| {
        let mut busy_until = busy_until.lock().unwrap();
        *busy_until = now.max(*busy_until) + each;
        Step::ok().after(ms(*busy_until - now + 40))
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_gives_few_answers_within_a_timeout_is_not_buried() {
    for (each, times, percent) in [(100, 2, 85), (100, 4, 65), (50, 2, 95), (50, 5, 75)] {
        let (client, _) = client(paced().total_timeout(ms(1_000)), in_order(each));
        let capacity = 20_000 / each;
        let answers = load(&client, each / times, capacity * times, order).await;
        let served = (answers.len() - failed(&answers).len()) as u64;
        assert!(
            100 * served >= percent * capacity,
            "{each} {times}: {served}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_of_uneven_answers_are_not_taken_for_a_queue() {
    for seed in 0..100 {
        let mut random = SmallRng::seed_from_u64(seed);
        let latencies = [(); 200].map(|()| (667.0 * 9_f64.powf(random.random())) as u64);
        let step = move |call: &Call, _| Step::ok().after(ms(latencies[number_of(call) as usize]));
        let (client, _) = client(paced().total_timeout(ms(6_300)), step);
        let lost = failed(&load(&client, 200, 200, order).await);
        assert!(lost.is_empty(), "{seed}: {lost:?}");
    }
}
