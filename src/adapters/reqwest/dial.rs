//! The reqwest clients inside a [`Client`](super::client::Client), and when one is replaced.
//!
//! reqwest cannot be told to drop a connection. But an HTTP/2 connection that has died silently, or that a
//! balancer has tied to a bad server, would get every retry. So its origin gets a new client, with an empty pool.
//!
//! After a timeout or two 5xx in a row, an origin gets new connections, at most once in 5 s. With a cookie
//! store it does not, since that would be lost. HTTP/2 pings after 10 s of silence.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::configure::CONNECT_TIMEOUT;
use super::reqwest::{Client, ClientBuilder, Error, Request, Response, redirect, retry};
use crate::layers::{PerEndpoint, Target};
use crate::message::Outgoing;
use crate::rt::Instant;
use crate::shared::{Key, Placement, Table};
use crate::sync::lock;

/// The least time between two replacements for one origin, and between two new clients for all.
const REPLACE_INTERVAL: Duration = Duration::from_secs(5);
/// A retry gets a new client if the old one has answered nothing for this long. It is also the time
/// without a frame after which HTTP/2 pings.
const SILENCE: Duration = Duration::from_secs(10);
/// An origin that is not called for this long is forgotten. reqwest has closed its connections by then.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);

/// The user's settings for each of reqwest's clients.
#[derive(Clone)]
pub(super) struct Settings(pub(super) Arc<dyn Fn(ClientBuilder) -> ClientBuilder + Send + Sync>);

pub(super) struct Dialer {
    settings: Settings,
    /// What each origin starts with.
    first: Client,
    /// The latest replacement, and when it was made. Origins that fail together share it.
    spare: Mutex<Option<(Client, Instant)>>,
    /// False if the cookies would be lost with a client.
    may_replace: bool,
    origins: Table<Arc<Peer>>,
    endpoints: PerEndpoint<Arc<Peer>, Error>,
}

/// An origin or an endpoint.
pub(super) struct Peer {
    /// Present if its client dials an address in place of a name.
    target: Option<Target>,
    state: Mutex<State>,
}

struct State {
    client: Client,
    /// How often the client has been replaced, and when that last was.
    generation: u64,
    replaced: Option<Instant>,
    used: Instant,
    /// The start of the first attempt since any has ended.
    silent_since: Option<Instant>,
    server_errors: u8,
    is_suspect: bool,
}

/// A running attempt. One that is dropped has timed out, as far as its peer can tell.
struct Watch<'a> {
    peer: &'a Peer,
    generation: u64,
    started: Instant,
    end: End,
}

enum End {
    TimedOut,
    Failed,
    Answered { is_server_error: bool },
}

impl Settings {
    /// A builder with our defaults and the user's settings, and whether those leave the redirects to us.
    pub(super) fn builder(&self) -> (ClientBuilder, bool) {
        // A builder does not show whether a policy was set, but it drops ours if one is.
        let ours = Arc::new(());
        let is_kept = Arc::downgrade(&ours);
        let policy = redirect::Policy::custom(move |attempt| {
            let _kept = &ours;
            attempt.stop()
        });
        let defaults = Client::builder()
            .redirect(policy)
            .connect_timeout(CONNECT_TIMEOUT);
        // With any retries left, reqwest would copy each request, although it never sends the copy.
        let never = retry::never().max_retries_per_request(0);
        let builder = (self.0)(defaults.http2_keep_alive_interval(SILENCE)).retry(never);
        match is_kept.strong_count() {
            0 => (builder, false),
            _ => (builder.redirect(redirect::Policy::none()), true),
        }
    }

    fn client(&self, target: Option<&Target>) -> Result<Client, Error> {
        let builder = self.builder().0;
        match target.and_then(Target::name_and_address) {
            Some((name, address)) => builder.resolve(name, address).build(),
            None => builder.build(),
        }
    }
}

impl Dialer {
    pub(super) fn new(settings: Settings, first: Client, may_replace: bool) -> Self {
        let (own, shared) = (settings.clone(), first.clone());
        let endpoints = PerEndpoint::try_new(move |target| match target.name_and_address() {
            Some(_) => Ok(Peer::new(own.client(Some(target))?, Some(target.clone()))),
            None => Ok(Peer::new(shared.clone(), None)),
        });
        Self {
            settings,
            first,
            spare: Mutex::default(),
            may_replace,
            origins: Table::default(),
            endpoints: endpoints.trusting_uri(),
        }
    }

    /// Finds the peer of a `request`, and gives that the origin which its client expects.
    pub(super) fn peer(&self, request: &mut impl Outgoing) -> Result<Arc<Peer>, Error> {
        let head = request.head();
        if head.extension::<Placement>().is_some() || Placement::being_checked(head.uri).is_some() {
            return self.endpoints.client_for(request, None);
        }
        let (fresh, now) = (|| Peer::new(self.first.clone(), None), Instant::now());
        let is_idle = |it: &mut Arc<Peer>| now - lock(&it.state).used >= FORGET_AFTER;
        let known = self
            .origins
            .entry(Key::of_uri(head.uri), now, fresh, is_idle, |it| it.clone());
        Ok(known.unwrap_or_else(fresh))
    }

    pub(super) async fn execute(
        &self,
        peer: &Peer,
        request: Request,
        is_retry: bool,
    ) -> Result<Response, Error> {
        let (client, mut watch) = {
            let (mut state, now) = (lock(&peer.state), Instant::now());
            if self.may_replace
                && state.is_due(is_retry, now)
                && let Ok(client) = self.replacement(peer, now)
            {
                *state = State {
                    generation: state.generation + 1,
                    replaced: Some(now),
                    ..State::new(client, now)
                };
            }
            state.used = now;
            state.silent_since.get_or_insert(now);
            let watch = Watch {
                peer,
                generation: state.generation,
                started: now,
                end: End::TimedOut,
            };
            (state.client.clone(), watch)
        };
        let result = client.execute(request).await;
        watch.end = match &result {
            Ok(response) => End::Answered {
                is_server_error: response.status().is_server_error(),
            },
            Err(error) if error.is_timeout() && !error.is_connect() => End::TimedOut,
            Err(_) => End::Failed,
        };
        result
    }

    fn replacement(&self, peer: &Peer, now: Instant) -> Result<Client, Error> {
        if let Some(target) = &peer.target {
            return self.settings.client(Some(target));
        }
        let spare = &mut *lock(&self.spare);
        match spare {
            Some((client, made)) if now - *made < REPLACE_INTERVAL => Ok(client.clone()),
            _ => Ok(spare.insert((self.settings.client(None)?, now)).0.clone()),
        }
    }
}

impl Peer {
    fn new(client: Client, target: Option<Target>) -> Arc<Self> {
        let state = Mutex::new(State::new(client, Instant::now()));
        Arc::new(Self { target, state })
    }
}

impl State {
    fn new(client: Client, now: Instant) -> Self {
        Self {
            client,
            generation: 0,
            replaced: None,
            used: now,
            silent_since: None,
            server_errors: 0,
            is_suspect: false,
        }
    }

    /// Whether the client is to be replaced before an attempt.
    fn is_due(&self, is_retry: bool, now: Instant) -> bool {
        // A read that hangs keeps running beside its copy, so it has not timed out.
        let hangs = is_retry
            && self
                .silent_since
                .is_some_and(|since| now - since >= SILENCE);
        (self.is_suspect || self.server_errors >= 2 || hangs)
            && self.replaced.is_none_or(|at| now - at >= REPLACE_INTERVAL)
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let state = &mut *lock(&self.peer.state);
        match self.end {
            _ if state.generation != self.generation => {}
            // If others were answered meanwhile, the connection is alive.
            End::TimedOut => {
                state.is_suspect |= state
                    .silent_since
                    .is_some_and(|since| since <= self.started)
            }
            End::Failed => state.silent_since = None,
            End::Answered { is_server_error } => {
                state.server_errors =
                    state.server_errors.saturating_add(1) * u8::from(is_server_error);
                (state.silent_since, state.is_suspect) = (None, false);
            }
        }
    }
}
