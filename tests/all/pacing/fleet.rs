//! A fleet with a real store, or without one. The simulation has its timing.

use std::net::SocketAddr;
use std::{env, fs};

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Fleet, FleetSnapshot, Pacing};

use super::{Client, paced};
use crate::support::program::{Program, free_address, this_test_as};
use crate::support::server::raw;
use crate::support::tls::Authority;
use crate::support::{RequestExt, failures, get, logged, ms};

const PASSWORD: &str = "open-sesame";

fn member(url: &str, calls_a_second: u32) -> Client {
    let pacing = Pacing::new().at_most(calls_a_second, ms(1_000));
    Client::new(
        paced(pacing.fleet(Fleet::redis(url, "shop").unwrap())),
        [Step::ok()],
    )
}

fn fleet_of(member: &Client) -> FleetSnapshot {
    let mut quotas = member.layer.snapshot().quotas.into_iter();
    quotas.find_map(|it| it.fleet).unwrap()
}

fn log_of(test: impl Future<Output = ()>) -> String {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    logged(|| runtime.unwrap().block_on(test))
}

async fn cli(store: SocketAddr, command: &[&str]) -> String {
    let mut cli = Command::new("valkey-cli");
    cli.args(["-p", &store.port().to_string()]).args(command);
    let output = cli.env("REDISCLI_AUTH", PASSWORD).output().await.unwrap();
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

async fn store() -> (Program, SocketAddr, String) {
    let address = free_address();
    let store = Program::valkey(address, &["--requirepass", PASSWORD]).await;
    (store, address, format!("redis://:{PASSWORD}@{address}"))
}

#[test]
fn a_bad_url_or_name_is_an_error_that_does_not_show_the_password() {
    for url in [
        "",
        "cache:6379",
        "http://:secret@cache",
        "redis://:secret@",
        "redis://:secret@cache:port",
        "redis://:secret@cache/db",
    ] {
        let error = Fleet::redis(url, "shop").unwrap_err();
        assert!(
            error.to_string().contains("must look like")
                && !format!("{error:?}").contains("secret"),
            "{url}"
        );
    }
    assert!(Fleet::redis("redis://cache", " ").is_err());
    for url in [
        "redis://:secret@cache\n",
        "rediss://me:secret@[::1]:6380/2",
        "valkey://cache",
    ] {
        let pacing = Pacing::new().fleet(Fleet::redis(url, "shop").unwrap());
        assert!(!format!("{pacing:?}").contains("secret"));
    }
}

#[test]
fn calls_go_on_at_their_limit_if_the_store_is_closed_or_silent_or_refuses() {
    let log = log_of(async {
        let silent = raw(|_, stream| async {
            let _open = stream;
            std::future::pending::<std::io::Result<()>>().await
        });
        let other = raw(|_, mut stream| async move {
            let echo =
                format!("-ERR unknown command 'AUTH', with args beginning with: '{PASSWORD}'\r\n");
            stream.write_all(echo.as_bytes()).await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        });
        let servers = [
            format!("http://{}", free_address()),
            silent.await,
            other.await,
        ];
        let check = async |url: String| {
            let member = member(
                &url.replace("http://", &format!("redis://:{PASSWORD}@")),
                50,
            );
            assert_eq!(failures(&member.burst(10).await), 0);
            assert!(
                member.times()[9] - member.times()[0] >= 140 && !fleet_of(&member).is_connected
            );
        };
        join_all(servers.map(check)).await;
    });
    assert_eq!(
        log.matches("fleet goes on without its store").count(),
        3,
        "{log}"
    );
    assert!(!log.contains(PASSWORD));
}

#[test]
#[ignore = "needs Valkey"]
fn members_take_the_tighter_limit_and_say_so_once() {
    let log = log_of(async {
        let (_store, _, url) = store().await;
        let (tight, loose) = (member(&url, 20), member(&url, 1_000));
        tight.get().await.unwrap();
        let start = Instant::now();
        let answers = tokio::join!(tight.burst(15), loose.burst(15));
        assert_eq!(failures(&answers.0) + failures(&answers.1), 0);
        assert!(start.elapsed() >= ms(1_400));
        assert_eq!(
            (fleet_of(&loose).members, &*fleet_of(&loose).name),
            (2, "shop")
        );
    });
    assert_eq!(
        log.matches("the tighter limit of another member").count(),
        1,
        "{log}"
    );
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn the_store_has_only_digests_that_expire_and_an_idle_member_leaves_it_alone() {
    let (_store, address, url) = store().await;
    let member = member(&url, 100);
    member
        .send(get().header("authorization", "Bearer token"))
        .await
        .unwrap();
    let key = cli(address, &["KEYS", "*"]).await;
    // Members of other releases must find the same key.
    assert_eq!(key, "safe-retry:1:80b5ea100434cd03");
    let values = cli(address, &["HGETALL", &key]).await.replace("fleet", "");
    assert!(
        values
            .chars()
            .all(|it| it.is_ascii_digit() || it.is_whitespace()),
        "{values}"
    );

    sleep(ms(2_000)).await;
    cli(address, &["CONFIG", "RESETSTAT"]).await;
    sleep(ms(4_500)).await;
    assert!(
        !cli(address, &["INFO", "commandstats"])
            .await
            .contains("eval")
    );
    assert_eq!(cli(address, &["DBSIZE"]).await, "0");
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn what_cannot_be_read_in_the_store_is_ignored() {
    let (_store, address, url) = store().await;
    let member = member(&url, 1_000);
    member.get().await.unwrap();
    let key = cli(address, &["KEYS", "*"]).await;
    let [huge, future] =
        ["99999999999999999999 ", "9000000000000000 "].map(|it| [it.repeat(9), it.repeat(4)]);
    for (is_replaced, command) in [
        (true, &["SET", &key, "text"][..]),
        (true, &["RPUSH", &key, "item"]),
        (false, &["HSET", &key, "fleet", "nan", "7", "-1 inf 1e300 "]),
        (false, &["HSET", &key, "fleet", &huge[0]]),
        (false, &["HSET", &key, "fleet", &future[0]]),
        (
            false,
            &["HSET", &key, "7", &huge[1], "8", &future[1], "9", ""],
        ),
    ] {
        if is_replaced {
            cli(address, &["DEL", &key]).await;
        }
        cli(address, command).await;
        // The members are counted again in this time.
        assert_eq!(failures(&member.burst(1_200).await), 0);
        assert_eq!(
            (fleet_of(&member).is_connected, fleet_of(&member).members),
            (true, 1),
            "{command:?}"
        );
        assert_ne!(cli(address, &["PTTL", &key]).await, "-1");
    }
}

#[test]
#[ignore = "needs Valkey"]
fn a_wrong_password_is_logged_without_its_text_and_a_closed_connection_is_not() {
    let log = log_of(async {
        let (_store, address, url) = store().await;
        let (wrong, right) = (
            member(&format!("redis://:not-{PASSWORD}@{address}"), 100),
            member(&url, 100),
        );
        for _ in 0..2 {
            assert!(wrong.get().await.is_ok() && right.get().await.is_ok());
            sleep(ms(600)).await;
            cli(address, &["CLIENT", "KILL", "TYPE", "normal"]).await;
        }
        assert!(!fleet_of(&wrong).is_connected && fleet_of(&right).is_connected);
    });
    assert!(
        log.lines().count() == 1 && log.contains("WRONGPASS") && !log.contains(PASSWORD),
        "{log}"
    );
}

#[tokio::test]
#[ignore = "needs Valkey"]
async fn it_connects_with_tls_to_a_store_that_the_system_trusts() {
    // The roots are named by a variable, so the member that trusts them is another process.
    const STORE: &str = "TLS_STORE";
    let is_connected = async |url: &str| {
        let member = member(url, 20);
        assert_eq!(failures(&member.burst(40).await), 0);
        fleet_of(&member).is_connected
    };
    if let Ok(url) = env::var(STORE) {
        return assert!(is_connected(&url).await);
    }
    let (folder, authority, address) = (
        tempfile::tempdir().unwrap(),
        Authority::new("store"),
        free_address(),
    );
    let save = |name, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let ([certificate, key], port) = (authority.issue(), address.port().to_string());
    let options = [
        ["--port", "0"],
        ["--tls-port", &port],
        ["--tls-auth-clients", "no"],
        ["--tls-cert-file", &save("certificate", &certificate)],
        ["--tls-key-file", &save("key", &key)],
        ["--requirepass", PASSWORD],
    ];
    let _store = Program::valkey(address, options.as_flattened()).await;
    let url = format!("rediss://default:{PASSWORD}@{address}");
    let mut trusting = this_test_as(STORE, &url);
    let trusting = trusting
        .env("SSL_CERT_FILE", save("roots", &authority.pem()))
        .status();
    assert!(trusting.await.unwrap().success());
    assert!(!is_connected(&url).await);
}
