//! A server that works through its requests in order, even those whose callers have given up.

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
