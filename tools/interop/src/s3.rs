//! reqwest against MinIO, signed for each attempt.

use std::collections::HashSet;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, iter};

use futures_util::future::BoxFuture;
use http::Extensions;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Next};
use ring::digest::{Context, SHA256, digest};
use rusty_s3::Method;
use tower_safe_retry::reqwest_0_13::{ReplayBodyExt, ResumeMiddleware};
use tower_safe_retry::{
    Backoff, BufferResponseLayer, Idempotency, Policy, ReplayBody, ResumeLayer, SafeRetryLayer,
};

use crate::process::{free_address, start, trusting_client};
use crate::relay::Relay;

const SIZE: u64 = 256 << 20;
const PART: u64 = 16 << 20;
/// MinIO's default user and password.
const ADMIN: &str = "minioadmin";

/// Signs the URL, with a number that makes each signature a new one.
fn sign<'a>(
    mut request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, reqwest_middleware::Result<Response>> {
    static SIGNED: AtomicU32 = AtomicU32::new(0);
    let mut query: Vec<_> = request.url().query_pairs().into_owned().collect();
    assert!(
        query.iter().all(|(name, _)| name != "X-Amz-Signature"),
        "an attempt starts unsigned"
    );
    query.push(("nonce".into(), SIGNED.fetch_add(1, Relaxed).to_string()));
    query.sort();
    let method = match request.method().as_str() {
        "GET" => Method::Get,
        "POST" => Method::Post,
        _ => Method::Put,
    };
    let (mut url, query) = (
        request.url().clone(),
        query.iter().map(|(name, value)| (&**name, &**value)),
    );
    url.set_query(None);
    let now = jiff::Timestamp::now();
    *request.url_mut() = rusty_s3::signing::sign(
        &now,
        method,
        url,
        ADMIN,
        ADMIN,
        None,
        "us-east-1",
        60,
        query,
        iter::empty(),
    );
    next.run(request, extensions)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_multipart_upload_and_its_download_arrive_with_the_right_hash() {
    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    let line = format!(
        "minio server data --address={address} --console-address={}",
        free_address()
    );
    let probe = trusting_client().get(format!("http://{address}/minio/health/cluster"));
    let _minio = start(folder.path(), &line, probe).await;
    let relay = Relay::start(&format!("http://{address}"), 2).await;

    let (path, mut data) = (folder.path().join("upload"), vec![0; SIZE as usize]);
    SmallRng::seed_from_u64(1).fill_bytes(&mut data[..(1 << 20) + 7]);
    for start in ((1 << 20) + 7..data.len()).step_by((1 << 20) + 7) {
        data.copy_within(..((1 << 20) + 7).min(SIZE as usize - start), start);
    }
    fs::write(&path, &data).unwrap();

    let policy = Policy::s3()
        .backoff(Backoff::constant(Duration::from_millis(20)))
        .attempt_timeout(Duration::from_secs(15));
    let retrying = |builder: ClientBuilder| {
        let buffer = BufferResponseLayer::new(1 << 20);
        builder
            .with(SafeRetryLayer::new(policy.clone()))
            .with(buffer)
            .with(sign)
            .build()
    };
    let resume = ResumeMiddleware::new(
        ResumeLayer::new(policy.clone()),
        retrying(ClientBuilder::new(trusting_client())),
    );
    let client = retrying(ClientBuilder::new(trusting_client()).with(resume));

    // A repeated bucket or completion is refused as a duplicate, so the download is their check.
    let object = format!("{}/bucket/object", relay.url);
    client
        .put(format!("{}/bucket", relay.url))
        .body("")
        .send()
        .await
        .unwrap();
    let begun = client
        .post(format!("{object}?uploads="))
        .body("")
        .with_extension(Idempotency::Idempotent);
    let begun = begun
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .text()
        .await
        .unwrap();
    let id = begun
        .split_once("<UploadId>")
        .unwrap()
        .1
        .split_once('<')
        .unwrap()
        .0;

    let mut parts = String::new();
    for (number, start) in (1..).zip((0..SIZE).step_by(PART as usize)) {
        let body = ReplayBody::file_range(&path, start..start + PART)
            .await
            .unwrap();
        let part = client
            .put(format!("{object}?partNumber={number}&uploadId={id}"))
            .replay_body(body);
        let part = part.send().await.unwrap().error_for_status().unwrap();
        let tag = part.headers()["etag"].to_str().unwrap();
        parts += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
    }
    let complete = client
        .post(format!("{object}?uploadId={id}"))
        .with_extension(Idempotency::Idempotent);
    complete
        .body(format!(
            "<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"
        ))
        .send()
        .await
        .unwrap();

    let mut download = client
        .get(&object)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    let mut hash = Context::new(&SHA256);
    while let Some(chunk) = download.chunk().await.unwrap() {
        hash.update(&chunk);
    }
    assert_eq!(hash.finish().as_ref(), digest(&SHA256, &data).as_ref());

    let targets = relay.targets();
    assert_eq!(
        targets.iter().collect::<HashSet<_>>().len(),
        targets.len(),
        "a signature was used twice"
    );
    let downloads = targets
        .iter()
        .rev()
        .take_while(|target| !target.contains("uploadId"))
        .count();
    assert!(downloads >= 2, "the download was not cut");
    println!(
        "{} requests, {} faults",
        targets.len(),
        relay.faults_of_every_kind()
    );
}
