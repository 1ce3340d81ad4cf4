//! A fleet meets its targets.

use std::sync::Arc;
use std::time::Duration;

use http::Request;
use http::request::Builder;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Pacing, Policy, SafeRetry, SafeRetryLayer};

use simulation::fleet::figures::{refused, used};
use simulation::fleet::load::Load;
use simulation::fleet::store::{Fault, Store};
use simulation::fleet::{ROWS, refused_without_a_limit};
use simulation::pacing::server::Says;

/// Other sizes and another seed than the benchmark's. The largest fleet runs every other cell.
#[test]
fn a_fleet_keeps_to_its_limit_and_uses_it() {
    for row in ROWS {
        for (members, step) in [(3, 1), (20, 1), (200, 2)] {
            let cells = row.cells(members, 7).into_iter().step_by(step);
            for worst in row.worst(cells.collect()) {
                assert!(worst.holds(), "{worst} in {:?}", worst.cell);
            }
        }
    }
}

#[test]
fn members_share_what_the_server_says_remains() {
    let refused = |has_fleet| {
        let load = Load {
            has_fleet,
            ..Load::new(16, 7)
        };
        refused_without_a_limit(load, [Says::OpenAi, Says::GitHub])
    };
    let (together, apart) = (refused(true), refused(false));
    assert!(together <= 1.0 && apart > 5.0, "{together}% and {apart}%");
}

/// A cut of one member does not end its refusals, since the others take what it gives up.
#[test]
fn members_keep_their_learnt_rates_while_a_silent_server_goes_on_refusing() {
    let refused = refused_without_a_limit(Load::new(16, 7), [Says::Nothing, Says::RetryAfter]);
    assert!(refused <= 30.0, "{refused}%");
}

/// With uneven work, one member has the quota nearly to itself, and its rate overshoots now and then.
#[test]
fn the_refusals_of_a_rate_that_has_overshot_are_not_taken_for_noise() {
    let load = Load {
        has_fleet: false,
        ..Load::new(2, 1)
    };
    let refused = refused_without_a_limit(load, [Says::Nothing, Says::RetryAfter]);
    assert!(refused <= 6.0, "{refused}%");
}

#[test]
fn more_members_than_the_quota_has_calls_still_share_it() {
    let load = Load {
        is_stated: false,
        says: Says::OpenAi,
        ..Load::new(120, 7)
    };
    let run = load.run();
    let (refused, used) = (refused(&load, &run), used(&load, &run));
    assert!(refused < 3.0 && used > 85.0, "{refused}% and {used}%");
}

type Client = SafeRetry<Mock<String>>;

/// A member, its layer, and the server that it calls.
struct Member(Client, SafeRetryLayer, Mock<String>);

fn per_second(calls: u32) -> Pacing {
    Pacing::new().at_most(calls, Duration::from_secs(1))
}

fn policy(store: &Arc<Store>, pacing: Pacing) -> Policy {
    let policy = Policy::new().partition_by(|request| request.headers().get("tenant").cloned());
    policy.pacing(store.join(pacing, 0, Duration::from_millis(1)))
}

impl Member {
    fn new(policy: Policy, latency: u64) -> Self {
        let server = Mock::new([Step::ok().after(Duration::from_millis(latency))]);
        let layer = SafeRetryLayer::new(policy);
        Self(layer.layer(server.clone()), layer, server)
    }

    /// Starts so many calls of each of these `workers`. They end with the set.
    fn start(&self, request: impl Fn() -> Builder, workers: usize, calls: usize) -> JoinSet<()> {
        let worker = |_| {
            let (client, request) = (self.0.clone(), request().body(String::new()).unwrap());
            async move {
                for _ in 0..calls {
                    client.clone().oneshot(request.clone()).await.unwrap();
                }
            }
        };
        (0..workers).map(worker).collect()
    }

    fn batch(&self) -> JoinSet<()> {
        self.start(|| Request::get("http://api/"), 200, 100_000)
    }
}

/// The requests a second of each member, over 10 s from so many seconds on.
async fn rates<const N: usize>(members: [&Member; N], from: u64) -> [usize; N] {
    sleep(Duration::from_secs(from)).await;
    let before = members.map(|it| it.2.received().len());
    sleep(Duration::from_secs(10)).await;
    std::array::from_fn(|index| (members[index].2.received().len() - before[index]) / 10)
}

#[tokio::test(start_paused = true)]
async fn the_tighter_limit_holds_only_while_its_member_lives() {
    let store = Store::new(None);
    let hourly = Pacing::new()
        .at_most(1, Duration::from_secs(3_600))
        .max_wait(Duration::MAX);
    let [loose, tight, tightest] =
        [per_second(100), per_second(21), hourly].map(|it| Member::new(policy(&store, it), 0));
    let (_batch, other) = (loose.batch(), tight.batch());
    assert_eq!(rates([&loose, &tight], 1).await, [10, 10]);
    let rate = loose.1.snapshot().quotas[1].rate.unwrap();
    assert_eq!(rate.round(), 21.0);

    let last = tightest.batch();
    assert_eq!(rates([&loose, &tight], 1).await, [0, 0]);
    drop((other, last));
    assert_eq!(rates([&loose], 7).await, [97]);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_follow_a_reload_into_a_fleet_to_other_limits_and_out() {
    let store = Store::new(None);
    let [a, b] = [(); 2].map(|()| Member::new(Policy::new().pacing(per_second(40)), 0));
    let _batches = [a.batch(), b.batch()];
    sleep(Duration::from_millis(500)).await;
    for (limit, each) in [(42, 20), (1, 0), (105, 50)] {
        for member in [&a, &b] {
            member.1.reload(policy(&store, per_second(limit)));
        }
        assert!(
            rates([&a, &b], 2)
                .await
                .iter()
                .all(|rate| (each..=each + 1).contains(rate))
        );
        assert_eq!(a.1.snapshot().quotas[1].fleet.as_ref().unwrap().members, 2);
    }
    a.1.reload(Policy::new().pacing(per_second(40)));
    assert!(matches!(rates([&a, &b], 2).await, [40, 101..=102]));
}

#[tokio::test(start_paused = true)]
async fn each_origin_and_each_partition_has_its_own_quota() {
    let store = Store::new(None);
    let get = |uri| move || Request::get(uri);
    let of = |uri, tenant| move || Request::get(uri).header("tenant", tenant);
    let members = [(); 6].map(|()| Member::new(policy(&store, per_second(42)), 0));
    let _batches = [
        members[0].start(get("https://api/"), 99, 99),
        members[1].start(get("https://API:443/"), 99, 99),
        members[2].start(get("https://other/"), 99, 99),
        members[3].start(of("https://api/", "a"), 99, 99),
        members[4].start(of("https://other/", "a"), 99, 99),
        members[5].start(of("https://api/", "b"), 99, 99),
    ];
    assert_eq!(rates(members.each_ref(), 1).await, [20, 20, 40, 20, 20, 40]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_use_its_share_leaves_it_to_the_others() {
    let store = Store::new(None);
    let slow = Member::new(policy(&store, per_second(200).max_in_flight(4)), 2_000);
    let fast = Member::new(policy(&store, per_second(200)), 0);
    let _batches = [slow.batch(), fast.batch()];
    let [slow, fast] = rates([&slow, &fast], 3).await;
    assert!(slow >= 1 && fast >= 185, "{slow} and {fast}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_come_one_after_the_other_do_not_wait_for_the_store() {
    let member = Member::new(policy(&Store::new(None), per_second(1_000)), 5);
    let _worker = member.start(|| Request::get("http://api/"), 1, 100_000);
    assert!(rates([&member], 1).await[0] >= 195);
}

#[tokio::test(start_paused = true)]
async fn calls_from_before_a_reload_do_not_keep_the_old_limit_alive() {
    let store = Store::new(None);
    let patient = |pacing| {
        policy(&store, pacing)
            .attempt_timeout(None)
            .total_timeout(None)
    };
    let member = Member::new(patient(per_second(10)), 60_000);
    let _calls = member.start(|| Request::get("http://api/"), 5_000, 1);
    sleep(Duration::from_secs(2)).await;
    member.1.reload(patient(per_second(100)));
    assert_eq!(rates([&member], 2).await, [97]);
}

#[tokio::test(start_paused = true)]
async fn members_that_find_the_store_gone_together_do_not_send_together() {
    let store = Store::new(Some((Fault::Killed, 2.0..99.0)));
    let member = |seed| Member::new(policy(&store, per_second(20)).seed(seed), 0);
    let members = Vec::from_iter((0..20).map(member));
    let call = |it: &Member| it.start(|| Request::get("http://api/"), 1, 1);
    let sent = || {
        members
            .iter()
            .filter(|it| it.2.received().len() == 2)
            .count()
    };

    let _first = Vec::from_iter(members.iter().map(call));
    sleep(Duration::from_secs(3)).await;
    let _second = Vec::from_iter(members.iter().map(call));
    sleep(Duration::from_millis(200)).await;
    assert!(sent() < 10, "{}", sent());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(sent(), 20);
}

#[tokio::test(start_paused = true)]
async fn with_no_stated_limit_the_first_calls_hardly_wait_for_the_store() {
    for (fault, calls, longest) in [
        (None, 10, 5),
        (None, 200, 120),
        (Some((Fault::Hangs, 0.0..99.0)), 200, 230),
    ] {
        let member = Member::new(policy(&Store::new(fault), Pacing::new()), 1_000);
        let _calls = member.start(|| Request::get("http://api/"), calls, 1);
        sleep(Duration::from_millis(longest)).await;
        assert_eq!(member.2.received().len(), calls, "{longest}");
    }
}
