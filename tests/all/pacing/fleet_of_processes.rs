//! Eight processes share a quota at nginx, while the store is killed and restarted, and one of them is killed.

use std::fs::{self, File};
use std::io::Write;
use std::time::SystemTime;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_safe_retry::{EventKind, Fleet, Pacing, Policy, SafeRetry};

use crate::support::program::{Program, free_address, this_test_as};
use crate::support::server::{Protocol, client};
use crate::support::{drain, ms, request};

/// It has the URL of the server, that of the store or a dash, and the file for the member's attempts.
const AS_MEMBER: &str = "FLEET_MEMBER";
const LIMIT: u32 = 100;
const CALLS: u32 = 250;

/// Shares are in percent.
#[derive(Debug)]
struct Figures {
    refused: f64,
    used: f64,
    fullest_ten_seconds: f64,
    slowest_over_fastest: f64,
}

/// Sends its calls from 16 workers, and writes down when each attempt has ended, and its status.
async fn member(role: &str) {
    let [server, store, path] = role.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
    let fleet = (store != "-").then(|| Fleet::redis(store, "test").unwrap());
    let file = File::create(path).unwrap();
    let policy = Policy::new()
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS])
        .pacing(Pacing::new().at_most(LIMIT, ms(1_000)).fleet(fleet))
        .observer(move |event| {
            if let EventKind::AttemptEnded(attempt) = event.kind() {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
                let line = format!("{now} {}\n", attempt.status().unwrap().as_u16());
                (&file).write_all(line.as_bytes()).unwrap();
            }
        });
    let client = SafeRetry::new(client(Protocol::Http1), policy);
    let call = async |_| {
        let response = client
            .clone()
            .oneshot(request("POST", server, ""))
            .await
            .unwrap();
        // Without a fleet, calls may fail. The parent counts them.
        drain(response.into_body()).await;
    };
    stream::iter(0..CALLS).for_each_concurrent(16, call).await;
}

/// Returns the figures, and how many calls of the seven survivors have failed.
async fn run(has_fleet: bool) -> (Figures, usize) {
    let (folder, server, store_address) =
        (tempfile::tempdir().unwrap(), free_address(), free_address());
    let config = format!(
        "limit_req_zone $server_port zone=all:1m rate={LIMIT}r/s; limit_req_log_level info; limit_req_status 429;
         server {{ listen {server};
             location / {{ limit_req zone=all burst={LIMIT} nodelay; try_files /none @ok; }}
             location @ok {{ return 200; }} }}"
    );
    let _server = Program::nginx(folder.path(), &config, server).await;
    let store = Program::valkey(store_address, &[]).await;
    let url = if has_fleet {
        format!("redis://{store_address}")
    } else {
        "-".into()
    };
    let paths: Vec<_> = (0..8)
        .map(|it| folder.path().join(format!("member-{it}")))
        .collect();
    let role = |path: &std::path::PathBuf| format!("http://{server}/ {url} {}", path.display());
    let mut members: Vec<_> = paths
        .iter()
        .map(|path| this_test_as(AS_MEMBER, &role(path)).spawn().unwrap())
        .collect();

    sleep(ms(5_000)).await;
    drop(store);
    sleep(ms(4_000)).await;
    let _store = Program::valkey(store_address, &[]).await;
    sleep(ms(3_000)).await;
    members.pop();
    for mut member in members {
        assert!(member.wait().await.unwrap().success());
    }

    let read = |path| {
        let attempt = |line: &str| {
            line.split_once(' ')
                .map(|(time, status)| (time.parse().unwrap(), status == "200"))
        };
        fs::read_to_string(path)
            .unwrap()
            .lines()
            .filter_map(attempt)
            .collect()
    };
    let attempts: Vec<Vec<(f64, bool)>> = paths.iter().map(read).collect();
    let accepted = |attempts: &[(f64, bool)]| attempts.iter().filter(|it| it.1).count();
    let mut all = attempts.concat();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (start, end, limit) = (all[0].0, all[all.len() - 1].0, f64::from(LIMIT));
    let fullest =
        (0..all.len()).map(|first| all[first..].partition_point(|it| it.0 < all[first].0 + 10.0));
    let times = || attempts[..7].iter().map(|it| it[it.len() - 1].0 - start);
    let figures = Figures {
        refused: 100.0 - 100.0 * accepted(&all) as f64 / all.len() as f64,
        used: 100.0 * accepted(&all) as f64 / (limit * (end - start)),
        fullest_ten_seconds: 100.0 * fullest.max().unwrap() as f64 / (10.0 * limit),
        slowest_over_fastest: times().fold(0.0, f64::max) / times().fold(f64::INFINITY, f64::min),
    };
    (
        figures,
        7 * CALLS as usize - accepted(&attempts[..7].concat()),
    )
}

#[tokio::test]
#[ignore = "needs Valkey and nginx"]
async fn eight_processes_keep_to_one_limit_through_the_loss_of_the_store_and_of_a_member() {
    if let Ok(role) = std::env::var(AS_MEMBER) {
        return member(&role).await;
    }
    let ((together, failures), (apart, failures_apart)) = tokio::join!(run(true), run(false));
    println!(
        "in a fleet, {failures} calls fail: {together:.2?}\nwithout, {failures_apart}: {apart:.2?}"
    );
    assert_eq!(failures, 0);
    assert!(together.refused <= 1.0 && apart.refused > 5.0);
    assert!(together.fullest_ten_seconds <= 120.0 && together.slowest_over_fastest <= 1.25);
    // The simulation has 95%. A busy machine misses some turns.
    assert!(together.used >= 85.0);
}
