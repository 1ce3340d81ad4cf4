//! A real etcd, which is killed and restarted under load.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::process::{Child, Command};
use tokio::time::sleep;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower_safe_retry::grpc::Methods;
use tower_safe_retry::{Backoff, Policy, Report, SafeRetry};

use super::fixture::{channel, generated};
use crate::support::ms;
use crate::support::server::closed_port;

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
    /// How often the key was written.
    #[prost(int64, tag = 4)]
    version: i64,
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

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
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
