//! The client of a world, with its features or without one of them.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use simulation::fleet::store::{self, Store};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::{
    BearerLayer, Breaker, Ejection, Endpoints, Lookup, Pacing, PerEndpoint, Policy, ReconcileLayer,
    Report, RequestHead, ResumeLayer, SafeRetryLayer, Target, Token,
};

use crate::server::{MAX_COST, Purpose, Server, seconds};
use crate::world::{Fault, Feature, Name, Replicas};

pub const ORIGIN: &str = "http://api.test";

pub type Answer = Response<BoxBody<Bytes, BoxError>>;
pub type Client = BoxCloneSyncService<Request<String>, Answer, BoxError>;

pub fn request(method: &str, uri: &str, purpose: Purpose) -> Request<String> {
    let request = Request::builder()
        .method(method)
        .uri(uri)
        .extension(purpose);
    request.body(String::new()).unwrap()
}

/// The clients of each member.
pub fn members(server: &Arc<Server>, off: Option<Feature>) -> Vec<Vec<Client>> {
    let world = &server.world;
    let has = |feature| off != Some(feature) && world.features_on().contains(&feature);
    let store = world.fleet.filter(|_| has(Feature::Fleet)).map(|fleet| {
        let fault = if fleet.hangs {
            store::Fault::Hangs
        } else {
            store::Fault::Killed
        };
        let from = |share| share * world.start_of(world.calls.count);
        Store::new(
            fleet
                .outage
                .map(|(share, length)| (fault, from(share)..from(share) + length)),
        )
    });
    let member = |number| clients(server, policy(server, has, number, store.as_ref()), has);
    (0..world.members()).map(member).collect()
}

/// One client for each account. They share a retry layer.
fn clients(server: &Arc<Server>, policy: Policy, has: impl Fn(Feature) -> bool) -> Vec<Client> {
    let (world, layer) = (&server.world, SafeRetryLayer::new(policy));
    let wire = wire(server, has(Feature::Balancing));
    let of_account = |account| {
        let (signed, mut client) = match has(Feature::Bearer) {
            true => {
                let signed = boxed(bearer(server, account, &layer, &wire).layer(wire.clone()));
                (signed.clone(), boxed(layer.layer(signed)))
            }
            false => {
                let sign = move |mut request: Request<String>| {
                    let token = format!("Bearer {account}-inf").parse().unwrap();
                    request.headers_mut().insert("authorization", token);
                    request
                };
                let retrying = layer.layer(wire.clone());
                (
                    boxed(wire.clone().map_request(sign)),
                    boxed(retrying.map_request(sign)),
                )
            }
        };
        if let Some(lookups) = world.lookups {
            let asker = if lookups.is_through_layer {
                client.clone()
            } else {
                signed
            };
            client = boxed(reconcile(server, asker).layer(client));
        }
        match world.calls.answers {
            // Under this layer, an open body keeps its place among the attempts in flight.
            Some(_) => boxed(
                ResumeLayer::new(Policy::new().seed(1))
                    .layer(client)
                    .map_response(erase),
            ),
            None => client,
        }
    };
    (0..world.calls.accounts).map(of_account).collect()
}

fn policy(
    server: &Arc<Server>,
    has: impl Fn(Feature) -> bool,
    member: u32,
    store: Option<&Arc<Store>>,
) -> Policy {
    let (world, features) = (&server.world, server.world.features);
    let mut policy = Policy::new()
        .seed(world.seed + u64::from(member))
        .retry_unsent(true)
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS])
        .breaker(has(Feature::Breaker).then(Breaker::new))
        .wait_for_ready(
            features
                .wait_for_ready
                .filter(|_| has(Feature::WaitForReady))
                .map(seconds),
        );
    if world.longest_latency() > 5.0 {
        policy = policy.attempt_timeout(seconds(world.longest_latency() * 2.0));
    }
    if features.one_attempt {
        policy = policy.max_attempts(1);
    }
    if has(Feature::Hedging) {
        policy = policy.hedge_at_percentile(0.95);
    }
    if has(Feature::Pacing) {
        let is_of_tokens = world.calls.gives_costs && world.quota.is_some_and(|it| it.has_costs);
        let pacing =
            (features.at_most.into_iter()).fold(Pacing::new(), |it, most| match is_of_tokens {
                true => it.cost_at_most(most * MAX_COST, seconds(1.0)),
                false => it.at_most(most, seconds(1.0)),
            });
        let pacing = features
            .max_in_flight
            .into_iter()
            .fold(pacing, Pacing::max_in_flight);
        policy = policy.pacing(match store {
            Some(store) => store.join(pacing, member as usize, seconds(0.001)),
            None => pacing,
        });
    }
    if let Some(mut replicas) = world.replicas.filter(|_| has(Feature::Balancing)) {
        replicas.has_fallback &= replicas.fallback_fault.is_none() || has(Feature::Fallback);
        policy = policy
            .endpoints(endpoints(replicas).ejection(has(Feature::Ejection).then(Ejection::new)));
    }
    if has(Feature::HealthCheck) {
        let server = server.clone();
        policy = policy.health_check(move |origin: Uri| {
            server.log.lock().unwrap().checks.push(server.now());
            let host = origin.host().unwrap().to_owned();
            let answer = server
                .clone()
                .serve(host, request("GET", ORIGIN, Purpose::Check));
            async { answer.await.is_ok_and(|it| it.status() == 200) }
        });
    }
    policy
}

fn address(index: u32) -> IpAddr {
    Ipv4Addr::from_bits((10 << 24) + index).into()
}

fn endpoints(
    Replicas {
        count,
        has_fallback,
        name,
        ..
    }: Replicas,
) -> Endpoints {
    let turn = AtomicU32::new(0);
    let look_up = move |_| {
        let answered = (count * 2 / 5).max(1);
        let first = turn.fetch_add(answered, Relaxed);
        let addresses: Vec<_> = (first..first + answered)
            .map(|it| address(it % count))
            .collect();
        let found = (name == Some(Name::Rotates)).then_some(addresses);
        async { found.ok_or(io::Error::other("no answer")) }
    };
    let listed = (0..count).map(|index| format!("http://{}", address(index)));
    let set = match name {
        Some(_) => Endpoints::resolve_with(ORIGIN, look_up),
        None => Endpoints::new(listed).and_then(|set| set.named("api.test")),
    };
    match has_fallback {
        true => set.unwrap().fallback(["http://fallback"]).unwrap(),
        false => set.unwrap(),
    }
}

/// Sends a request to the server. Unless the layer `is_balancing`, it picks any endpoint at random.
fn wire(server: &Arc<Server>, is_balancing: bool) -> Client {
    let server = server.clone();
    boxed(
        PerEndpoint::new(move |target: &Target| {
            server.log.lock().unwrap().clients += 1;
            let (server, host) = (server.clone(), target.address().host().unwrap().to_owned());
            service_fn(move |request: Request<String>| {
                let host = match server
                    .world
                    .replicas
                    .filter(|_| !is_balancing && host != "tokens")
                {
                    Some(set) if set.name == Some(Name::NeverResolves) => "fallback".to_owned(),
                    Some(set) => {
                        let draw = server.draw("endpoint", *request.extensions().get().unwrap());
                        address((draw * f64::from(set.count)) as u32).to_string()
                    }
                    None => host.clone(),
                };
                server.clone().serve(host, request)
            })
        })
        .map_response(erase),
    )
}

fn bearer(
    server: &Arc<Server>,
    account: u32,
    layer: &SafeRetryLayer,
    wire: &Client,
) -> BearerLayer {
    let (server, logins) = (server.clone(), server.world.logins.unwrap());
    let client = if logins.is_through_layer {
        boxed(layer.layer(wire.clone()))
    } else {
        wire.clone()
    };
    let uri =
        match logins.is_at_server && (logins.is_through_layer || server.world.replicas.is_none()) {
            true => "http://api.test/token",
            false => "http://tokens/token",
        };
    let tokens = Arc::new(AtomicU32::new(0));
    BearerLayer::new(ORIGIN, move || {
        let (server, client, tokens) = (server.clone(), client.clone(), tokens.clone());
        async move {
            let now = server.now();
            server.log.lock().unwrap().logins.push(now);
            match logins.fault.filter(|_| tokens.load(Relaxed) > 0) {
                Some(Fault::Silent) => std::future::pending().await,
                Some(_) => return Err("the token server is down".into()),
                None => {}
            }
            let mut login = request("POST", uri, Purpose::Login);
            login
                .extensions_mut()
                .insert(tower_safe_retry::Idempotency::Idempotent);
            if client.oneshot(login).await?.status() != 200 {
                return Err::<_, BoxError>("no token".into());
            }
            let (number, expiry) = (
                tokens.fetch_add(1, Relaxed),
                server.now() + logins.lifetime.unwrap_or(1e9),
            );
            if number == 0 {
                server.log.lock().unwrap().first_tokens.push(server.now());
            }
            Ok(Token::new(format!("{account}-{number}-{expiry}"))
                .expires_in(logins.lifetime.map(seconds)))
        }
    })
}

fn reconcile(server: &Arc<Server>, asker: Client) -> ReconcileLayer<Answer> {
    let server = server.clone();
    ReconcileLayer::new(
        Policy::new().seed(1),
        move |head: &RequestHead, _: &Report| {
            let Some(&Purpose::Call(call)) = head.extension() else {
                unreachable!()
            };
            server.log.lock().unwrap().lookups.push(server.now());
            let uri = format!("{ORIGIN}{}", head.path());
            let asking = asker
                .clone()
                .oneshot(request("GET", &uri, Purpose::Lookup(call)));
            let was_applied =
                server
                    .world
                    .is_among("lost", call, server.world.lookups.map(|it| it.lost));
            async move {
                Ok::<_, BoxError>(match asking.await? {
                    answer if answer.status() != 200 => Lookup::Unknown,
                    answer if was_applied => Lookup::Applied(answer),
                    _ => Lookup::Cancelled,
                })
            }
        },
    )
}

fn erase<B>(response: Response<B>) -> Answer
where
    B: BodyExt<Data = Bytes, Error: Into<BoxError>> + Send + Sync + 'static,
{
    response.map(|body| body.map_err(Into::into).boxed())
}

fn boxed<S>(service: S) -> Client
where
    S: tower::Service<Request<String>, Response = Answer, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    BoxCloneSyncService::new(service.map_err(Into::into))
}
