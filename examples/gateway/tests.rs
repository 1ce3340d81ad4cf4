//! The gateway beside HAProxy, over the same replicas at the same time, and a replica that stops.
//!
//! `cargo test --features full --example gateway` runs them. They need `haproxy`.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::time::sleep;
use tower::{Service, ServiceExt};
use tower_safe_retry::{Endpoints, Policy, ReplayBody, SafeRetry};

use super::callers::{Kind, failed_calls};
use super::proxy;
use super::replica::{Ledger, Mode, Replica};

const CALLS: usize = 1_500;
const CHANCE: usize = 4;

/// It retries all that it safely can: any failed connect, and any failure of a GET or a keyed POST.
const CONFIG: &str = "
defaults
    mode http
    timeout connect 500ms
    timeout server 1s
    timeout client 30s
    retries 3
    option redispatch 1
    retry-on all-retryable-errors
listen gateway
    balance leastconn
    option httpchk GET /health
    default-server check inter 1s fall 2 rise 1
    http-request disable-l7-retry if METH_POST !{ req.hdr(idempotency-key) -m found }
";

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

fn client(is_grpc: bool) -> Client<HttpConnector, ReplayBody> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    Client::builder(TokioExecutor::new())
        .http2_only(is_grpc)
        .build(tcp)
}

/// Some other connection may have taken the port for a moment.
async fn restart(address: SocketAddr, ledger: &Ledger) -> Replica {
    for _ in 0..1_000 {
        if let Ok(replica) = Replica::start(address, ledger.clone()).await {
            return replica;
        }
        sleep(ms(10)).await;
    }
    panic!("{address} stays taken");
}

/// `options` go on its own address and on that of each replica.
async fn start_haproxy(
    replicas: impl Iterator<Item = String>,
    options: &str,
) -> (SocketAddr, Child) {
    let address = listen().await.local_addr().unwrap();
    let mut config = format!("{CONFIG}    bind {address} {options}\n");
    for (index, replica) in replicas.enumerate() {
        config += &format!("    server replica{index} {replica} {options}\n");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    let mut command = Command::new("haproxy");
    let child = command
        .args(["-q", "-db", "-f"])
        .arg(file.path())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    for _ in 0..200 {
        if tokio::net::TcpStream::connect(address).await.is_ok() {
            return (address, child);
        }
        sleep(ms(25)).await;
    }
    panic!("HAProxy did not start");
}

/// Gives the first replica this fault for 4 s. `Draining` restarts all three in turn instead.
async fn disturb(fault: Mode, replicas: &mut [Replica], ledger: &Ledger) {
    sleep(ms(1_000)).await;
    let (count, lasts) = if fault == Mode::Draining {
        (3, 1_000)
    } else {
        (1, 4_000)
    };
    for replica in &mut replicas[..count] {
        replica.set(fault).await;
        sleep(ms(lasts)).await;
        match fault {
            Mode::Draining => *replica = restart(replica.address, ledger).await,
            Mode::Killed => {}
            _ => replica.set(Mode::Healthy).await,
        }
        sleep(ms(1_000)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_gateway_keeps_up_with_haproxy_through_each_fault_and_repeats_no_write() {
    println!("| Fault | Ours | HAProxy | Writes applied twice |\n|---|---|---|---|");
    // Only a POST without a key may fail, and only one that the replica got before it was ejected.
    // Five failures eject it, and the calls that it already holds by then fail too.
    for (fault, most, name) in [
        (Mode::Killed, 4, "one replica is killed"),
        (Mode::Unavailable, 5, "one answers 503 at once for 4 s"),
        (Mode::Hanging, 6, "one hangs for 4 s"),
        (Mode::Draining, 2, "all restart in turn, each down for 1 s"),
    ] {
        let (ledger, mut replicas) = (Ledger::default(), Vec::new());
        for _ in 0..3 {
            replicas.push(
                Replica::start("127.0.0.1:0".parse().unwrap(), ledger.clone())
                    .await
                    .unwrap(),
            );
        }
        let origins = replicas
            .iter()
            .map(|replica| format!("http://{}", replica.address));
        let gateway = proxy::start(
            Policy::mesh().endpoints(Endpoints::new(origins).unwrap()),
            axum::Router::new(),
        )
        .await
        .unwrap();
        let addresses = replicas.iter().map(|replica| replica.address.to_string());
        let (haproxy, _process) = start_haproxy(addresses, "").await;

        let calls =
            |proxy| failed_calls(proxy, 0..CALLS, &[Kind::Get, Kind::KeyedPost, Kind::Post]);
        let (ours, theirs, ()) = tokio::join!(
            calls(gateway),
            calls(haproxy),
            disturb(fault, &mut replicas, &ledger)
        );
        println!(
            "| {name} | {} | {} | {} |",
            ours.len(),
            theirs.len(),
            ledger.applied_twice()
        );
        assert_eq!(ledger.applied_twice(), 0, "{name}");
        assert!(
            ours.iter().all(|kind| *kind == Kind::Post),
            "{name}: {ours:?}"
        );
        assert!(ours.len() <= most, "{name}: {} calls failed", ours.len());
        // Which POSTs a failing replica holds is chance.
        assert!(ours.len() <= theirs.len() + CHANCE, "{name}");
        // Between two of its health checks, HAProxy sends the fastest replica the most calls.
        assert!(
            fault != Mode::Unavailable || theirs.len() > most,
            "the fault had no effect"
        );
    }
}

/// Starts a server whose `/search` is unavailable, while every other path works.
async fn half_broken() -> String {
    let answer = async |uri: Uri, headers: http::HeaderMap, _: bytes::Bytes| {
        let is_bad = uri.path().ends_with("search");
        sleep(ms(if is_bad { 0 } else { 10 })).await;
        let response = match headers.get("content-type") {
            Some(grpc) => (Response::builder().header("content-type", grpc))
                .header("grpc-status", if is_bad { 14 } else { 0 }),
            None => Response::builder().status(if is_bad { 503 } else { 200 }),
        };
        response.body(Body::empty()).unwrap()
    };
    let listener = listen().await;
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    origin
}

/// Makes 200 calls a second, 30% of them to the bad route. Returns how many of the others fail.
async fn failed_payments<S>(client: S, origin: &str, is_grpc: bool) -> usize
where
    S: Service<Request<ReplayBody>, Response = Response<Incoming>> + Clone,
{
    let call = async |number: u64| {
        sleep(ms(5 * number)).await;
        let path = if number % 10 < 3 { "search" } else { "pay" };
        let mut call = Request::post(format!("{origin}/shop.Orders/{path}"));
        if path == "search" {
            call = call.header("idempotency-key", number);
        }
        if is_grpc {
            call = call
                .header("content-type", "application/grpc")
                .header("te", "trailers");
        }
        let call = call.body("\0\0\0\0\0".into()).unwrap();
        let is_ok = client.clone().oneshot(call).await.is_ok_and(|response| {
            response.status() == 200
                && response
                    .headers()
                    .get("grpc-status")
                    .is_none_or(|code| code == "0")
        });
        assert!(path == "pay" || !is_ok);
        path == "pay" && !is_ok
    };
    join_all((0..1_200).map(call))
        .await
        .into_iter()
        .filter(|failed| *failed)
        .count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_route_costs_the_healthy_one_nothing_over_http_and_grpc() {
    for (is_grpc, options) in [(false, ""), (true, "proto h2")] {
        let origins = join_all((0..3).map(|_| half_broken())).await;
        let addresses = origins.iter().map(|origin| origin.replace("http://", ""));
        let (haproxy, _process) = start_haproxy(addresses, options).await;
        let haproxy = format!("http://{haproxy}");
        let ours = |endpoints| {
            let layered = SafeRetry::new(client(is_grpc), Policy::mesh().endpoints(endpoints));
            failed_payments(layered, &origins[0], is_grpc)
        };
        let failed = tokio::join!(
            ours(Endpoints::new(&origins).ok()),
            ours(None),
            failed_payments(client(is_grpc), &haproxy, is_grpc)
        );
        println!(
            "gRPC: {is_grpc}; failed with endpoints, with one origin, and through HAProxy: {failed:?}"
        );
        assert_eq!(failed, (0, 0, 0));
    }
}

#[tokio::test]
async fn every_post_is_applied_once_while_its_only_server_is_stopped_for_ten_seconds() {
    let ledger = Ledger::default();
    let mut server = Replica::start("127.0.0.1:0".parse().unwrap(), ledger.clone())
        .await
        .unwrap();
    let address = server.address;
    let policy = Policy::new().retry_unsent(true).wait_for_ready(ms(30_000));
    let client = client(false);
    let call = async |number: u64| {
        sleep(ms(2_000 * number)).await;
        let payment = Request::post(format!("http://{address}/pay/{number}"));
        let payment = payment.body(ReplayBody::default()).unwrap();
        let result = SafeRetry::new(client.clone(), policy.clone())
            .oneshot(payment)
            .await;
        result.is_ok_and(|response| response.status().is_success())
    };
    let stop = async {
        sleep(ms(3_000)).await;
        server.set(Mode::Killed).await;
        sleep(ms(10_000)).await;
        restart(address, &ledger).await
    };
    let (succeeded, _server) = tokio::join!(join_all((0..9).map(call)), stop);
    assert_eq!(succeeded, [true; 9]);
    assert_eq!((ledger.applied(), ledger.applied_twice()), (9, 0));
}
