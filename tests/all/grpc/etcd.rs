//! A real etcd, which is killed and restarted under load, or watched through connections that break.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use tokio::process::{Child, Command};
use tokio::time::sleep;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower_safe_retry::grpc::Methods;
use tower_safe_retry::{Backoff, Policy, Report, SafeRetry};

use super::fixture::{channel, generated};
use crate::support::relay::breaking;
use crate::support::server::closed_port;
use crate::support::{ms, quick};

const RESTARTS: usize = 20;

/// Both a `PutRequest` with an empty value and a `RangeRequest` for one key.
#[derive(prost::Message)]
struct Key {
    #[prost(string, tag = 1)]
    key: String,
}

#[derive(prost::Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = 2)]
    kvs: Vec<KeyValue>,
}

#[derive(prost::Message)]
struct KeyValue {
    #[prost(int64, tag = 3)]
    mod_revision: i64,
    /// How often the key was written.
    #[prost(int64, tag = 4)]
    version: i64,
}

/// A `WatchRequest` that creates a watch.
#[derive(prost::Message)]
struct WatchRequest {
    #[prost(message, tag = 1)]
    create: Option<WatchFrom>,
}

#[derive(prost::Message)]
struct WatchFrom {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(int64, tag = 3)]
    start_revision: i64,
}

#[derive(prost::Message)]
struct WatchResponse {
    #[prost(message, repeated, tag = 11)]
    events: Vec<WatchEvent>,
}

#[derive(prost::Message)]
struct WatchEvent {
    #[prost(message, required, tag = 2)]
    kv: KeyValue,
}

#[derive(Clone)]
struct Kv(Grpc<SafeRetry<Channel>>);

impl Kv {
    async fn call<T: prost::Message + Default + 'static>(
        &mut self,
        method: &str,
        key: &str,
    ) -> Result<Response<T>, Status> {
        let mut request: Request<_> = generated(Key {
            key: key.to_owned(),
        });
        request.set_timeout(ms(60_000));
        self.0.ready().await.unwrap();
        self.0
            .unary(
                request,
                format!("/etcdserverpb.KV/{method}").parse().unwrap(),
                ProstCodec::default(),
            )
            .await
    }

    async fn version(&mut self, key: &str) -> i64 {
        let mut found = self.call::<RangeResponse>("Range", key).await;
        // Response headers commit a call, so no layer may retry one whose server dies after them.
        let is_committed = |status: &Status| {
            status.metadata().contains_key("content-type") && Report::of(status).is_none()
        };
        if found.as_ref().is_err_and(is_committed) {
            found = self.call("Range", key).await;
        }
        found
            .expect("a declared read")
            .into_inner()
            .kvs
            .first()
            .map_or(0, |found| found.version)
    }
}

fn start(folder: &Path, client: &str, peer: &str) -> Child {
    let mut command = Command::new("etcd");
    command
        .arg("--data-dir")
        .arg(folder)
        .args(["--heartbeat-interval=10", "--election-timeout=50"]);
    command.args([
        "--listen-client-urls",
        client,
        "--advertise-client-urls",
        client,
    ]);
    command.args([
        "--listen-peer-urls",
        peer,
        "--initial-advertise-peer-urls",
        peer,
    ]);
    command.arg(format!("--initial-cluster=default={peer}"));
    command
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Before 3.4.21 and 3.5.5, a lone etcd confirms a write before it has logged it, so a kill can lose it.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd 3.4.21, 3.5.5 or later"]
async fn no_write_is_applied_twice_and_every_read_succeeds() {
    let [client, peer] =
        [closed_port(), closed_port()].map(|(url, _)| url.trim_end_matches('/').to_owned());
    let folder = tempfile::tempdir().unwrap();
    let methods = Methods::new()
        .single_message(["etcdserverpb.KV"])
        .no_side_effects(["etcdserverpb.KV/Range"]);
    let policy = Policy::new()
        .grpc_methods(methods)
        .max_attempts(1_000)
        .backoff(Backoff::exponential(ms(10), ms(100)));
    let (mut kv, is_over) = (
        Kv(Grpc::new(SafeRetry::new(channel(client.clone()), policy))),
        Arc::new(AtomicBool::new(false)),
    );

    let worker = |worker| {
        let (mut kv, is_over) = (kv.clone(), is_over.clone());
        tokio::spawn(async move {
            let mut writes = Vec::new();
            while !is_over.load(SeqCst) && writes.len() < 5_000 {
                let key = format!("{worker}-{}", writes.len());
                let answer = kv.call::<()>("Put", &key).await;
                let version = kv.version(&key).await;
                assert!(
                    answer.is_err() || version == 1,
                    "{key} has version {version}"
                );
                writes.push((key, answer));
            }
            writes
        })
    };
    let workers: Vec<_> = (0..8).map(worker).collect();

    let mut etcd = start(folder.path(), &client, &peer);
    for _ in 0..RESTARTS {
        kv.version("up").await;
        sleep(ms(300)).await;
        etcd.kill().await.unwrap();
        etcd = start(folder.path(), &client, &peer);
    }
    is_over.store(true, SeqCst);

    let writes: Vec<_> = futures_util::future::try_join_all(workers)
        .await
        .unwrap()
        .into_iter()
        .flatten()
        .collect();
    let (mut saved, mut in_doubt) = (0, 0);
    for (key, answer) in &writes {
        let (version, report) = (kv.version(key).await, Report::of(answer));
        let most = i64::from(report.is_none_or(Report::may_have_applied));
        assert!(
            (i64::from(answer.is_ok())..=most).contains(&version),
            "{key} has version {version}"
        );
        saved += usize::from(answer.is_ok() && report.is_some());
        in_doubt += usize::from(answer.is_err());
    }
    println!(
        "{} writes: {saved} succeeded at a retry, and {in_doubt} failed in doubt",
        writes.len()
    );
    assert!(saved > 0 && in_doubt > 0, "the restarts met no write");
}

/// The manual's recipe for a watch, with a revision as the cursor.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn every_event_of_a_watch_arrives_once_and_in_order_through_100_breaks() {
    let [client, peer] =
        [closed_port(), closed_port()].map(|(url, _)| url.trim_end_matches('/').to_owned());
    let folder = tempfile::tempdir().unwrap();
    let _etcd = start(folder.path(), &client, &peer);
    let patient = quick().wait_for_ready(ms(30_000));
    let mut kv = Kv(Grpc::new(SafeRetry::new(channel(client.clone()), patient)));
    let (url, breaks) = breaking(client.replace("http://", ""), 100, 1_000).await;
    let (relayed, (versions, mut seen)) = (channel(url), tokio::sync::watch::channel(Vec::new()));
    kv.call::<()>("Put", "key").await.unwrap();

    let open = move |start_revision| {
        let mut watch = Grpc::new(relayed.clone());
        let create = Some(WatchFrom {
            key: "key".into(),
            start_revision,
        });
        let requests =
            Request::new(stream::iter([WatchRequest { create }]).chain(stream::pending()));
        async move {
            watch.ready().await?;
            let path = "/etcdserverpb.Watch/Watch".parse()?;
            let codec = ProstCodec::<_, WatchResponse>::default();
            let mut answers = watch.streaming(requests, path, codec).await?.into_inner();
            // The first message only says that the watch exists.
            answers.message().await?;
            let first = answers.message().await?.ok_or("the watch has ended")?;
            Ok::<_, tower::BoxError>(stream::iter([Ok(first)]).chain(answers))
        }
    };
    tokio::spawn(async move {
        let (policy, mut cursor) = (quick().max_attempts(50).budget(None), 1);
        while let Ok((mut answers, _)) = policy.run(|| open(cursor), |_| true).await {
            while let Some(Ok(answer)) = answers.next().await {
                for WatchEvent { kv } in answer.events {
                    cursor = kv.mod_revision + 1;
                    versions.send_modify(|versions| versions.push(kv.version));
                }
            }
        }
    });

    // etcd sends a backlog as one message, so the writer stays only a few events ahead.
    let mut written = 1;
    while breaks.load(SeqCst) < 100 && written < 20_000 {
        for _ in 0..3 {
            kv.call::<()>("Put", "key").await.unwrap();
        }
        written += 3;
        let caught_up = seen.wait_for(|versions| versions.len() >= written);
        tokio::time::timeout(ms(60_000), caught_up)
            .await
            .unwrap()
            .unwrap();
    }
    assert_eq!(*seen.borrow(), (1..=written as i64).collect::<Vec<_>>());
    assert_eq!(breaks.load(SeqCst), 100);
    println!("{written} events");
}
