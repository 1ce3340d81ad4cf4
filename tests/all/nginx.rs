//! Resuming from a server that we did not write.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use http_body_util::BodyExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use ring::digest::{Context, SHA256, digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower::{ServiceBuilder, ServiceExt};
use tower_safe_retry::{Outcome, ResumeLayer, ResumedBody, SafeRetryLayer};

use crate::support::program::{Program, free_address};
use crate::support::server::Protocol::Http1;
use crate::support::server::{client, raw, read_head};
use crate::support::{blob, drain, ms, quick, request};

struct Nginx {
    _process: Program,
    folder: tempfile::TempDir,
    relay: String,
    connections: Arc<AtomicU64>,
    relayed: Arc<AtomicU64>,
}

impl Nginx {
    /// Serves `object` through a relay that cuts its first connections after so many bytes.
    async fn start(object: &[u8], cuts: Vec<u64>) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        fs::write(folder.path().join("object"), object).unwrap();
        let config = format!("keepalive_timeout 0; server {{ listen {address}; root .; }}");
        let process = Program::nginx(folder.path(), &config, address).await;

        let (connections, relayed) = (Arc::<AtomicU64>::default(), Arc::<AtomicU64>::default());
        let counts = (connections.clone(), relayed.clone());
        let relay = raw(move |number, mut client| {
            let (allowed, relayed) = (
                cuts.get(number).copied().unwrap_or(u64::MAX),
                counts.1.clone(),
            );
            counts.0.fetch_add(1, SeqCst);
            async move {
                let mut server = TcpStream::connect(address).await?;
                server
                    .write_all(read_head(&mut client).await.as_bytes())
                    .await?;
                tokio::io::copy(&mut server.take(allowed), &mut client)
                    .await
                    .map(|count| relayed.fetch_add(count, SeqCst))
            }
        });
        Self {
            _process: process,
            folder,
            relay: relay.await,
            connections,
            relayed,
        }
    }

    async fn open(&self) -> ResumedBody {
        let stack = ServiceBuilder::new()
            .layer(ResumeLayer::new(quick()))
            .layer(SafeRetryLayer::new(quick()))
            .service(client(Http1));
        stack
            .oneshot(request("GET", &format!("{}object", self.relay), ""))
            .await
            .unwrap()
            .into_body()
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_large_file_survives_fifty_cuts() {
    let (object, mut dice) = (blob(256 << 20, 1), SmallRng::seed_from_u64(1));
    let nginx = Nginx::start(
        &object,
        (0..50).map(|_| dice.random_range(1..8 << 20)).collect(),
    )
    .await;
    let (mut body, mut hash) = (nginx.open().await, Context::new(&SHA256));
    while let Some(frame) = body.frame().await {
        hash.update(&frame.unwrap().into_data().unwrap());
    }
    assert_eq!(hash.finish().as_ref(), digest(&SHA256, &object).as_ref());
    assert_eq!(nginx.connections.load(SeqCst), 51);

    // The relay counts a connection when it ends.
    tokio::time::sleep(ms(200)).await;
    let extra = nginx.relayed.load(SeqCst) - object.len() as u64;
    println!("{extra} bytes relayed beyond the file's, response heads included");
    assert!(extra < object.len() as u64 / 100);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_file_that_is_replaced_during_the_download_is_an_error() {
    let nginx = Nginx::start(&blob(4 << 20, 1), vec![1 << 20]).await;
    let body = nginx.open().await;
    // nginx makes its ETag of the length and the time, in whole seconds.
    let (old, new) = (
        nginx.folder.path().join("object"),
        nginx.folder.path().join("new"),
    );
    fs::write(&new, blob(4 << 20, 2)).unwrap();
    fs::File::open(&new)
        .unwrap()
        .set_modified(std::time::SystemTime::now() + ms(5_000))
        .unwrap();
    fs::rename(new, old).unwrap();

    let (bytes, error) = drain(body).await;
    assert!(blob(4 << 20, 1).starts_with(&bytes));
    assert_eq!(error.unwrap().report().outcome(), Outcome::PermanentFailure);
}
