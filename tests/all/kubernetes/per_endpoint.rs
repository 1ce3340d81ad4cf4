//! One client for each endpoint, with TLS for the service's name.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};

use http::HeaderMap;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Layer, Service, ServiceExt};
use tower_safe_retry::test_util::Mock;
use tower_safe_retry::{
    Endpoints, ErrorKind, Outcome, PerEndpoint, Policy, ReplayBody, Report, SafeRetry,
    SafeRetryLayer, Target, hyper_rustls_0_27, reqwest_0_12 as ours, reqwest_0_13, tonic_0_14,
};

use super::pod::{Ledger, Pod, pod_ip};
use crate::support::server::{closed_port, scripted};
use crate::support::tls::{Authority, Identity, SERVICE};
use crate::support::{RequestExt, hosts, logged, ms, quick, request, steady};

/// Two pods, and a layer for them.
async fn cluster(authority: &Authority, identity: Identity) -> (Vec<Pod>, SafeRetryLayer) {
    let start = |number, port| {
        Pod::start(
            (pod_ip(number), port).into(),
            authority.acceptor(identity),
            Ledger::default(),
        )
    };
    let first = start(0, 0).await;
    let pods = vec![start(1, first.address.port()).await, first];
    let origins = pods.iter().map(|pod| format!("https://{}", pod.address));
    let endpoints = Endpoints::new(origins).unwrap().named(SERVICE).unwrap();
    (
        pods,
        SafeRetryLayer::new(quick().seed(1).endpoints(endpoints)),
    )
}

/// Calls that run at once reach both pods, and name the service.
async fn assert_reaches_both(pods: &[Pod], call: impl AsyncFn() -> HeaderMap) {
    let answers = futures_util::future::join_all((0..8).map(|_| call())).await;
    assert_eq!(
        answers
            .iter()
            .map(|it| &it["pod"])
            .collect::<HashSet<_>>()
            .len(),
        2
    );
    let name = format!("{SERVICE}:{}", pods[0].address.port());
    assert!(answers.iter().all(|it| it["authority"] == name));
}

fn hyper(
    authority: &Authority,
) -> impl Service<
    http::Request<ReplayBody>,
    Response = http::Response<hyper::body::Incoming>,
    Error = hyper_util::client::legacy::Error,
> + Clone {
    let builder = Client::builder(TokioExecutor::new());
    hyper_rustls_0_27::per_endpoint(builder, HttpConnector::new(), authority.client_config())
}

#[tokio::test]
async fn hyper_checks_the_certificate_against_the_services_name_whatever_the_host_header() {
    let authority = Authority::new("cluster");
    let (pods, layer) = cluster(&authority, Identity::Service).await;
    let client = layer.layer(hyper(&authority));
    let send = async |request| {
        client
            .clone()
            .oneshot(request)
            .await
            .unwrap()
            .headers()
            .clone()
    };
    assert_reaches_both(&pods, async || send(request("GET", "/", "")).await).await;
    for host in ["shop.example", "127.0.0.1:1"] {
        assert_eq!(
            send(request("GET", "/", "").header("host", host)).await["authority"],
            host
        );
    }

    let (_pods, layer) = cluster(&authority, Identity::WrongName).await;
    let lying = request("GET", "/", "").header("host", "other.test");
    let error = layer
        .layer(hyper(&authority))
        .oneshot(lying)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::Tls));
}

#[tokio::test]
async fn tonic_has_a_channel_for_each_pod_even_inside_a_spawned_task() {
    let authority = Authority::new("cluster");
    let (pods, layer) = cluster(&authority, Identity::Service).await;
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority.pem()));
    let client = HealthClient::new(layer.layer(tonic_0_14::per_endpoint(move |it| {
        it.tls_config(tls.clone())
    })));
    assert_reaches_both(&pods, async || {
        let mut client = client.clone();
        let call = tokio::spawn(async move { client.check(HealthCheckRequest::default()).await });
        call.await
            .unwrap()
            .unwrap()
            .metadata()
            .clone()
            .into_headers()
    })
    .await;
}

#[tokio::test]
async fn a_health_check_over_tls_finds_a_pod_that_has_restarted() {
    let authority = Authority::new("cluster");
    let start = |address| {
        Pod::start(
            address,
            authority.acceptor(Identity::Service),
            Ledger::default(),
        )
    };
    let pod = start((pod_ip(0), 0).into()).await;
    let address = pod.address;
    pod.stop(false).await;

    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority.pem()));
    let channels = tonic_0_14::per_endpoint(move |it| it.tls_config(tls.clone()));
    let (for_checks, passed) = (channels.clone(), Arc::new(Mutex::new(false)));
    let seen = passed.clone();
    let endpoints = Endpoints::new([format!("https://{address}")])
        .unwrap()
        .named(SERVICE)
        .unwrap();
    let policy = Policy::mesh()
        .endpoints(endpoints)
        .wait_for_ready(ms(20_000))
        .health_check(move |pod| {
            let (mut health, seen) = (
                HealthClient::with_origin(for_checks.clone(), pod),
                seen.clone(),
            );
            async move {
                let has_passed = health.check(HealthCheckRequest::default()).await.is_ok();
                *seen.lock().unwrap() |= has_passed;
                has_passed
            }
        });
    let mut client = HealthClient::new(SafeRetry::new(channels, policy));
    let (answer, _pod) = tokio::join!(client.check(HealthCheckRequest::default()), async {
        tokio::time::sleep(ms(500)).await;
        start(address).await
    });
    assert!(answer.is_ok() && *passed.lock().unwrap());
}

#[tokio::test]
async fn reqwest_works_as_a_service_as_a_middleware_and_with_a_builder() {
    use ours::RequestBuilderExt;

    let authority = Authority::new("cluster");
    let (pods, layer) = cluster(&authority, Identity::Service).await;
    let root = reqwest_0_12::Certificate::from_pem(authority.pem().as_bytes()).unwrap();
    let clients = ours::per_endpoint(move || {
        reqwest_0_12::Client::builder().add_root_certificate(root.clone())
    });
    let (plain, url) = (reqwest_0_12::Client::new(), format!("https://{SERVICE}/"));

    let service = layer.layer(clients.clone());
    let get = || plain.get(&url);
    assert_reaches_both(&pods, async || {
        service
            .clone()
            .oneshot(get().build().unwrap())
            .await
            .unwrap()
            .headers()
            .clone()
    })
    .await;
    assert_reaches_both(&pods, async || {
        get()
            .with_retry(&layer)
            .via(&clients)
            .send()
            .await
            .unwrap()
            .headers()
            .clone()
    })
    .await;
    let stack = reqwest_middleware_0_4::ClientBuilder::new(plain.clone())
        .with(layer)
        .with(clients)
        .build();
    assert_reaches_both(&pods, async || {
        stack.get(&url).send().await.unwrap().headers().clone()
    })
    .await;
}

#[tokio::test]
async fn with_reqwest_no_host_header_leads_away_from_the_pod_and_a_refusal_is_still_proof() {
    let ((pod, seen), (other, strays), (closed, _port)) = (
        scripted(&[200]).await,
        scripted(&[200]).await,
        closed_port(),
    );
    let endpoints = Endpoints::new([closed])
        .unwrap()
        .named("orders")
        .unwrap()
        .fallback([pod])
        .unwrap();
    let client = SafeRetry::new(
        reqwest_0_13::per_endpoint(reqwest::Client::builder),
        quick().retry_unsent(true).endpoints(endpoints),
    );
    let port = other.trim_end_matches('/').rsplit(':').next().unwrap();
    for host in [
        format!("127.0.0.1:{port}"),
        format!("localhost:{port}"),
        "0x7f.9".into(),
        "orders".into(),
    ] {
        let request = reqwest::Client::new()
            .post("http://orders/")
            .header("host", host)
            .build();
        let response = client.clone().oneshot(request.unwrap()).await.unwrap();
        assert!(Report::of(&response).is_none_or(|report| report.outcome() == Outcome::Success));
    }
    assert_eq!((seen.all().len(), strays.all().len()), (4, 0));
}

#[tokio::test(start_paused = true)]
async fn a_client_is_made_once_and_dropped_when_its_endpoint_has_left() {
    let (made, mock) = (
        Arc::new(Mutex::new(Vec::<(String, Weak<()>)>::new())),
        Mock::new([]),
    );
    let (record, inner) = (made.clone(), mock.clone());
    let clients = PerEndpoint::new(move |target: &Target| {
        let alive = Arc::new(());
        record.lock().unwrap().push((
            format!("{} {}", target.address(), target.server_name()),
            Arc::downgrade(&alive),
        ));
        ServiceExt::<http::Request<ReplayBody>>::map_response(inner.clone(), move |it| {
            (it, &alive).0
        })
    });
    let endpoints = Endpoints::new(["https://[fd00::1]:8443"])
        .unwrap()
        .named("orders")
        .unwrap();
    let client = SafeRetry::new(clients, steady().endpoints(endpoints.clone()));
    for (list, url) in [
        ("https://[fd00::1]:8443", "/"),
        ("https://[fd00::1]:8443", "/"),
        ("https://b", "/"),
        ("https://b", "http://c/"),
    ] {
        endpoints.replace([list]).unwrap();
        client
            .clone()
            .oneshot(request("GET", url, ""))
            .await
            .unwrap();
    }
    assert_eq!(hosts(&mock), ["orders", "orders", "b", "c"]);
    let made = made.lock().unwrap();
    let alive: Vec<_> = made
        .iter()
        .map(|(name, it)| (name.as_str(), it.strong_count() > 0))
        .collect();
    assert_eq!(
        alive,
        [
            ("https://[fd00::1]:8443/ orders", false),
            ("https://b/ b", true),
            ("http://c/ c", true)
        ]
    );
}

#[tokio::test]
async fn endpoints_over_one_channel_give_a_warning() {
    let layer =
        SafeRetryLayer::new(Policy::mesh().endpoints(Endpoints::new(["http://a"]).unwrap()));
    let channel = Endpoint::from_static("http://127.0.0.1:1").connect_lazy();
    assert!(logged(|| _ = layer.layer(channel)).contains("per_endpoint"));
    assert_eq!(logged(|| _ = layer.layer(tonic_0_14::per_endpoint(Ok))), "");
}

#[tokio::test]
async fn reqwests_proxy_serves_other_origins_and_a_fallback_but_no_pod() {
    let ((proxy, proxied), (pod, direct)) = (scripted(&[200]).await, scripted(&[200, 503]).await);
    let (other, bypassed) = scripted(&[200]).await;
    let clients = reqwest_0_13::per_endpoint(move || {
        reqwest::Client::builder().proxy(reqwest::Proxy::all(&proxy).unwrap())
    });
    let fallback = other.replace("127.0.0.1", "localhost");
    let endpoints = Endpoints::new([&pod])
        .unwrap()
        .fallback([fallback])
        .unwrap();
    let client = SafeRetry::new(clients, quick().endpoints(endpoints));
    for url in [&pod, &other, &pod] {
        let request = reqwest::Request::new(http::Method::GET, url.parse().unwrap());
        assert_eq!(client.clone().oneshot(request).await.unwrap().status(), 200);
    }
    assert_eq!(
        [direct, proxied, bypassed].map(|it| it.all().len()),
        [2, 2, 0]
    );
}
