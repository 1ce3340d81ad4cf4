//! A rolling deploy behind a real DNS server, beside HAProxy and tonic's own balancer.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::{FutureExt, StreamExt};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use http::HeaderMap;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tonic::metadata::MetadataMap;
use tonic::transport::channel::Change;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, ServiceExt};
use tower_safe_retry::{
    Endpoints, Outcome, Policy, Report, SafeRetry, hyper_rustls_0_27, tonic_0_14,
};

use super::pod::{Ledger, Pod, pod_ip};
use crate::support::program::{Program, free_address};
use crate::support::server::{Protocol, client};
use crate::support::tls::{Authority, Identity, SERVICE};
use crate::support::{drain, ms, request};

/// For each client, at 50 a second. Every other call is a write without a key.
const CALLS: u64 = 600;

/// Makes a call with these headers. An error says whether it is known to have been in flight.
type Caller = Box<dyn Fn(HeaderMap) -> LocalBoxFuture<'static, Result<(), bool>>>;

struct Cluster {
    authority: Authority,
    folder: tempfile::TempDir,
    pods: Vec<Pod>,
    ledger: Ledger,
    dns: SocketAddr,
    _dnsmasq: Program,
}

/// dnsmasq reads the file again when it changes.
fn publish(folder: &Path, pods: &[Pod]) {
    let lines: String = pods
        .iter()
        .map(|pod| format!("{} {SERVICE}\n", pod.address.ip()))
        .collect();
    std::fs::write(folder.join("next"), lines).unwrap();
    std::fs::rename(folder.join("next"), folder.join("hosts/pods")).unwrap();
}

impl Cluster {
    async fn start() -> Self {
        let (authority, folder, ledger) = (
            Authority::new("cluster"),
            tempfile::tempdir().unwrap(),
            Ledger::default(),
        );
        let mut pods: Vec<Pod> = Vec::new();
        for number in 0..3 {
            let address = (
                pod_ip(number),
                pods.first().map_or(0, |it| it.address.port()),
            );
            pods.push(
                Pod::start(
                    address.into(),
                    authority.acceptor(Identity::Service),
                    ledger.clone(),
                )
                .await,
            );
        }
        std::fs::create_dir(folder.path().join("hosts")).unwrap();
        std::fs::write(folder.path().join("ca.pem"), authority.pem()).unwrap();
        publish(folder.path(), &pods);

        let (dns, mut command) = (free_address(), Command::new("dnsmasq"));
        command.args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--no-resolv",
            "--no-hosts",
            "--local=/test/",
        ]);
        command.args([
            "--bind-interfaces",
            "--listen-address=127.0.0.1",
            &format!("--port={}", dns.port()),
        ]);
        command.arg(format!(
            "--hostsdir={}",
            folder.path().join("hosts").display()
        ));
        let _dnsmasq = Program::start(command.stderr(std::process::Stdio::null()), dns).await;
        Self {
            authority,
            folder,
            pods,
            ledger,
            dns,
            _dnsmasq,
        }
    }

    /// Replaces each pod. A graceful one leaves the DNS first, but stops before most clients have seen that.
    async fn deploy(&mut self, is_graceful: bool) {
        for number in 3..6 {
            sleep(ms(2_500)).await;
            let (old, tls) = (
                self.pods.remove(0),
                self.authority.acceptor(Identity::Service),
            );
            let address = (pod_ip(number), old.address.port()).into();
            self.pods
                .push(Pod::start(address, tls, self.ledger.clone()).await);
            publish(self.folder.path(), &self.pods);
            sleep(ms(if is_graceful { 300 } else { 0 })).await;
            old.stop(is_graceful).await;
        }
    }

    fn lookup(
        &self,
    ) -> impl Fn(String) -> futures_util::future::BoxFuture<'static, Result<Vec<IpAddr>, BoxError>> + use<>
    {
        let mut server = NameServerConfig::udp(self.dns.ip());
        server.connections[0].port = self.dns.port();
        let config = ResolverConfig::from_name_servers(vec![server]);
        let resolver = TokioResolver::builder_with_config(config, Default::default())
            .build()
            .unwrap();
        move |host| {
            let resolver = resolver.clone();
            async move { Ok(resolver.lookup_ip(host).await?.iter().collect()) }.boxed()
        }
    }

    fn policy(&self) -> Policy {
        let origin = format!("https://{SERVICE}:{}", self.pods[0].address.port());
        Policy::mesh()
            .retry_unsent(true)
            .endpoints(Endpoints::resolve_with(&origin, self.lookup()).unwrap())
    }

    fn tls(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.authority.pem()))
    }

    fn ours_for_https(&self) -> Caller {
        let (builder, tls) = (
            Client::builder(TokioExecutor::new()),
            self.authority.client_config(),
        );
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let clients = hyper_rustls_0_27::per_endpoint(builder, tcp, tls);
        let client = SafeRetry::new(clients, self.policy());
        http_caller("/".into(), move |request| {
            client
                .clone()
                .oneshot(request)
                .map(|it| it.map_err(Into::into))
        })
    }

    fn ours_for_grpc(&self) -> Caller {
        let tls = self.tls();
        let channels = tonic_0_14::per_endpoint(move |it| it.tls_config(tls.clone()));
        grpc_caller(SafeRetry::new(channels, self.policy()))
    }

    /// It is told of each change within a second.
    fn tonics_balancer(&self) -> Caller {
        let ((channel, changes), lookup) = (Channel::balance_channel(16), self.lookup());
        let (tls, port) = (self.tls().domain_name(SERVICE), self.pods[0].address.port());
        tokio::spawn(async move {
            let mut known = HashSet::new();
            while let Ok(found) = lookup(SERVICE.into()).await {
                let found = HashSet::from_iter(found);
                let endpoint = |ip| {
                    Endpoint::from_shared(format!("https://{ip}:{port}"))?.tls_config(tls.clone())
                };
                let added = found
                    .difference(&known)
                    .map(|&ip| Change::Insert(ip, endpoint(ip).unwrap()));
                let all: Vec<_> = added
                    .chain(known.difference(&found).map(|&ip| Change::Remove(ip)))
                    .collect();
                all.into_iter()
                    .for_each(|change| _ = changes.try_send(change));
                known = found;
                sleep(ms(1_000)).await;
            }
        });
        grpc_caller(channel)
    }

    /// It looks the name up each second, and retries all that it safely can.
    async fn haproxy(&self) -> (String, Program) {
        let (address, folder, port) = (
            free_address(),
            self.folder.path().display(),
            self.pods[0].address.port(),
        );
        let config = format!(
            "resolvers cluster\n nameserver dns {}\n timeout resolve 1s\n hold obsolete 0s\n\
             listen gateway\n mode http\n bind {address} proto h2\n balance leastconn\n\
             timeout connect 500ms\n timeout server 5s\n timeout client 30s\n\
             retries 3\n option redispatch 1\n retry-on all-retryable-errors\n\
             http-request disable-l7-retry unless {{ req.hdr(idempotency-key) -m found }}\n\
             server-template pod 6 {SERVICE}:{port} resolvers cluster init-addr none check inter 1s fall 2 rise 1 \
             ssl alpn h2 ca-file {folder}/ca.pem verifyhost {SERVICE}\n",
            self.dns
        );
        std::fs::write(format!("{folder}/haproxy.cfg"), config).unwrap();
        let mut command = Command::new("haproxy");
        let program = Program::start(
            command.args(["-q", "-db", "-f", &format!("{folder}/haproxy.cfg")]),
            address,
        )
        .await;
        (format!("http://{address}/"), program)
    }
}

fn was_in_flight(report: Option<&Report>) -> bool {
    report.is_some_and(|it| it.outcome() == Outcome::NotIdempotent && it.may_have_applied())
}

fn http_caller<F>(
    url: String,
    send: impl Fn(http::Request<tower_safe_retry::ReplayBody>) -> F + 'static,
) -> Caller
where
    F: Future<Output = Result<http::Response<hyper::body::Incoming>, BoxError>> + 'static,
{
    Box::new(move |headers| {
        let mut request = request("POST", &url, "amount=10");
        *request.headers_mut() = headers;
        let sending = send(request);
        Box::pin(async move {
            let response = sending
                .await
                .map_err(|error| was_in_flight(Report::of(&error)))?;
            let is_ok = response.status().is_success();
            drain(response.into_body()).await;
            is_ok.then_some(()).ok_or(false)
        })
    })
}

fn grpc_caller<S>(service: S) -> Caller
where
    S: tonic::client::GrpcService<tonic::body::Body, ResponseBody = tonic::body::Body>
        + Clone
        + 'static,
{
    Box::new(move |headers| {
        let (mut client, metadata) = (
            HealthClient::new(service.clone()),
            MetadataMap::from_headers(headers),
        );
        let request =
            tonic::Request::from_parts(metadata, Default::default(), HealthCheckRequest::default());
        Box::pin(async move {
            client
                .check(request)
                .await
                .map(drop)
                .map_err(|it| was_in_flight(Report::of(&it)))
        })
    })
}

/// Returns how many calls with a key have failed, and for each failed one without, whether it was in flight.
async fn load(name: &str, caller: &Caller) -> (usize, Vec<bool>) {
    let call = async |number: u64| {
        sleep(ms(20 * number)).await;
        let has_key = number.is_multiple_of(2);
        let names = &["write", "idempotency-key"][..1 + usize::from(has_key)];
        let headers = names.iter().map(|it| {
            (
                it.parse().unwrap(),
                format!("{name} {number}").parse().unwrap(),
            )
        });
        let result = timeout(ms(30_000), caller(headers.collect())).await;
        result
            .unwrap_or(Err(false))
            .err()
            .map(|was_in_flight| (has_key, was_in_flight))
    };
    let calls: futures_util::stream::FuturesUnordered<_> = (0..CALLS).map(call).collect();
    let failed: Vec<_> = calls.filter_map(std::future::ready).collect().await;
    let keyless: Vec<_> = failed.iter().filter(|it| !it.0).map(|it| it.1).collect();
    (failed.len() - keyless.len(), keyless)
}

async fn assert_survives(is_graceful: bool) {
    let mut cluster = Cluster::start().await;
    let ((proxy, _haproxy), h2) = (cluster.haproxy().await, client(Protocol::Http2));
    let callers = [
        ("ours, HTTPS", cluster.ours_for_https()),
        ("ours, gRPC", cluster.ours_for_grpc()),
        (
            "HAProxy, HTTPS",
            http_caller(proxy.clone(), move |it| {
                h2.request(it).map(|it| it.map_err(Into::into))
            }),
        ),
        (
            "HAProxy, gRPC",
            grpc_caller(Endpoint::from_shared(proxy).unwrap().connect_lazy()),
        ),
        ("tonic's balancer", cluster.tonics_balancer()),
    ];
    // HAProxy has no server before its first lookup.
    sleep(ms(2_500)).await;
    let loads = join_all(callers.iter().map(|(name, caller)| load(name, caller)));
    let (results, ()) = tokio::join!(loads, cluster.deploy(is_graceful));

    for ((name, _), (keyed, keyless)) in callers.iter().zip(&results) {
        println!(
            "graceful: {is_graceful}; {name}: {keyed} with a key and {} without have failed",
            keyless.len()
        );
    }
    for (keyed, keyless) in &results[..2] {
        assert!(*keyed == 0 && keyless.iter().all(|was_in_flight| *was_in_flight));
    }
    let ledger = cluster.ledger.lock().unwrap();
    assert!(
        ledger
            .iter()
            .all(|(write, count)| *count == 1 || !write.starts_with("ours"))
    );
}

#[tokio::test]
#[ignore = "needs dnsmasq and haproxy"]
async fn a_graceful_deploy_fails_no_call_but_a_keyless_write_in_flight() {
    assert_survives(true).await;
}

#[tokio::test]
#[ignore = "needs dnsmasq and haproxy"]
async fn nor_does_one_that_kills_each_pod() {
    assert_survives(false).await;
}
