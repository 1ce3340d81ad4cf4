//! kube against a real API server.

use std::collections::HashSet;
use std::future::ready;
use std::path::Path;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ListParams, PostParams, WatchEvent, WatchParams};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until, timeout};
use tower_safe_retry::reqwest_0_13::RequestBuilderExt;
use tower_safe_retry::{
    Backoff, BufferResponseLayer, ErrorKind, FixedBodyLayer, Outcome, Policy, Report,
    SafeRetryLayer,
};

use crate::clients;
use crate::process::{free_address, start, trusting_client};
use crate::relay::Relay;

const TOKEN: &str = "interop";
const CREATES: usize = 500;

async fn start_cluster(folder: &Path) -> (String, [Child; 2]) {
    let (etcd, peer, address) = (free_address(), free_address(), free_address());
    let line = format!(
        "etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls=http://{etcd} \
         --advertise-client-urls=http://{etcd} --listen-peer-urls=http://{peer}"
    );
    let store = start(
        folder,
        &line,
        trusting_client().get(format!("http://{etcd}/health")),
    )
    .await;

    std::fs::write(
        folder.join("tokens"),
        format!("{TOKEN},admin,admin,system:masters\n"),
    )
    .unwrap();
    let key = Command::new("openssl")
        .args(["genrsa", "-out", "key.pem", "2048"])
        .current_dir(folder)
        .output();
    assert!(key.await.unwrap().status.success());
    let (url, port) = (
        format!("https://{address}"),
        address.split(':').nth(1).unwrap(),
    );
    let line = format!(
        "kube-apiserver --etcd-servers=http://{etcd} --cert-dir=certs --token-auth-file=tokens \
         --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
         --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 \
         --service-account-issuer={url} --service-account-key-file=key.pem \
         --service-account-signing-key-file=key.pem"
    );
    let probe = trusting_client()
        .get(format!("{url}/api/v1/namespaces/default"))
        .bearer_auth(TOKEN);
    let server = start(folder, &line, probe).await;
    (url, [server, store])
}

fn config_maps(relay: &Relay, policy: Policy) -> Api<ConfigMap> {
    let mut config = kube::Config::new(relay.url.parse().unwrap());
    config.auth_info.token = Some(TOKEN.to_owned().into());
    let retry =
        FixedBodyLayer::new(SafeRetryLayer::new(policy)).buffer(BufferResponseLayer::new(16 << 20));
    Api::namespaced(clients::kube(config, retry).unwrap(), "default")
}

fn config_map(kind: &str, order: usize) -> ConfigMap {
    let object = serde_json::json!({
        "metadata": {"generateName": "order-", "labels": {"kind": kind}},
        "data": {"order": order.to_string()},
    });
    serde_json::from_value(object).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_object_is_created_twice_every_list_succeeds_and_a_watch_stays_open() {
    let folder = tempfile::tempdir().unwrap();
    let (url, _cluster) = start_cluster(folder.path()).await;
    let (relay, clean) = (
        Relay::start(&url, 5).await,
        Relay::start(&url, usize::MAX).await,
    );

    // The first GET through any relay is cut, so a list takes that fault.
    let watched = config_maps(&clean, Policy::kubernetes());
    let listed = watched.list(&ListParams::default()).await.unwrap().metadata;
    let watch = watched
        .watch(
            &WatchParams::default().labels("kind=late"),
            &listed.resource_version.unwrap(),
        )
        .await
        .unwrap();
    let opened = Instant::now();
    let mut changes =
        Box::pin(watch.try_filter(|event| ready(!matches!(event, WatchEvent::Bookmark(_)))));
    let first_change = tokio::spawn(async move { (changes.try_next().await, opened.elapsed()) });

    let quick = Policy::kubernetes()
        .max_attempts(6)
        .backoff(Backoff::constant(Duration::from_millis(20)))
        .attempt_timeout(Duration::from_secs(5))
        .not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
    let (api, orders) = (
        &config_maps(&relay, quick),
        &ListParams::default().labels("kind=order"),
    );
    let create = |order| async move {
        let created = api
            .create(&PostParams::default(), &config_map("order", order))
            .await;
        if order % 5 == 0 {
            api.list(orders).await.unwrap();
        }
        if let Err(error @ kube::Error::Service(_)) = &created {
            let report = Report::of(error as &dyn std::error::Error).unwrap();
            assert!(report.outcome() == Outcome::NotIdempotent && report.may_have_applied());
        }
        created.is_ok().then_some(order)
    };
    let created: Vec<_> = stream::iter(0..CREATES)
        .map(create)
        .buffer_unordered(8)
        .collect()
        .await;
    let created: HashSet<_> = created.into_iter().flatten().collect();

    let stored = api.list(orders).await.unwrap().items;
    let distinct: HashSet<usize> = stored
        .iter()
        .map(|map| map.data.as_ref().unwrap()["order"].parse().unwrap())
        .collect();
    println!(
        "{} faults; {} creates succeeded, and {} more were applied in doubt",
        relay.faults_of_every_kind(),
        created.len(),
        distinct.len() - created.len(),
    );
    assert_eq!(stored.len(), distinct.len(), "an object was created twice");
    assert!(created.is_subset(&distinct) && distinct.len() > created.len() && created.len() >= 400);

    // The preset's total timeout is 90 s, and the watch has been silent until now.
    sleep_until(opened + Duration::from_secs(92)).await;
    api.create(&PostParams::default(), &config_map("late", 0))
        .await
        .ok();
    api.create(&PostParams::default(), &config_map("late", 1))
        .await
        .ok();
    let change = timeout(Duration::from_secs(10), first_change)
        .await
        .unwrap()
        .unwrap();
    assert!(
        matches!(change, (Ok(Some(WatchEvent::Added(_))), _)),
        "{change:?}"
    );
    assert_eq!(
        clean
            .targets()
            .iter()
            .filter(|target| target.contains("watch=true"))
            .count(),
        1
    );

    // Its certificate is its own, which reqwest with native-tls refuses for good.
    let wary = reqwest::Client::builder().no_proxy().build().unwrap();
    let error = wary
        .get(url)
        .with_retry(&SafeRetryLayer::default())
        .send()
        .await
        .unwrap_err();
    assert_eq!(
        (error.report().attempts(), error.kind()),
        (1, Some(ErrorKind::Tls))
    );
}
