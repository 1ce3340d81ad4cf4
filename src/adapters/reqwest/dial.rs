//! The reqwest clients inside a [`Client`](super::client::Client), and when one is replaced.
//!
//! reqwest cannot be told to drop a connection. But an HTTP/2 connection that has died silently, or that a
//! balancer has tied to a bad server, would get every retry. So its origin gets a new client, with an empty pool.
//!
//! After a timeout or two 5xx in a row, an origin gets new connections, at most once in 5 s. With a cookie
//! store it does not, since that would be lost. HTTP/2 pings after 10 s of silence.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::configure::CONNECT_TIMEOUT;
use super::reqwest::{Client, ClientBuilder, Error, Response, redirect, retry};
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
    /// What each origin starts with.
    first: Client,
    /// Absent if the cookies would be lost with a client.
    replacements: Option<Arc<Replacements>>,
    /// The origin that was called first. Most clients call no other, and this spares them the table.
    home: OnceLock<(Key, Arc<Peer>)>,
    origins: Table<Arc<Peer>>,
    endpoints: PerEndpoint<Arc<Peer>, Error>,
}

struct Replacements {
    settings: Settings,
    /// The latest one, and when it was made. Origins that fail together share it.
    spare: Mutex<Option<(Client, Instant)>>,
}

/// An origin or an endpoint.
pub(super) struct Peer {
    /// Present if its client dials an address in place of a name.
    target: Option<Target>,
    replacements: Option<Arc<Replacements>>,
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
pub(super) struct Watch {
    peer: Arc<Peer>,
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
        let replacements = may_replace.then(|| {
            let (settings, spare) = (settings.clone(), Mutex::default());
            Arc::new(Replacements { settings, spare })
        });
        let (shared, own) = (first.clone(), replacements.clone());
        let endpoints = PerEndpoint::try_new(move |target| {
            let target = target.name_and_address().and(Some(target));
            let client = target.map_or(Ok(shared.clone()), |_| settings.client(target))?;
            Ok(Peer::new(client, target.cloned(), own.clone()))
        });
        Self {
            first,
            replacements,
            home: OnceLock::new(),
            origins: Table::default(),
            endpoints: endpoints.trusting_uri(),
        }
    }

    /// Finds the peer of a `request`, and gives that the origin which its client expects.
    pub(super) fn peer(
        &self,
        request: &mut impl Outgoing,
        now: Instant,
    ) -> Result<Arc<Peer>, Error> {
        let head = request.head();
        if head.extension::<Placement>().is_some() || Placement::being_checked(head.uri).is_some() {
            return self.endpoints.client_for(request, None);
        }
        let fresh = || Peer::new(self.first.clone(), None, self.replacements.clone());
        let key = Key::of_uri(head.uri);
        let (home, peer) = self.home.get_or_init(|| (key, fresh()));
        if *home == key {
            return Ok(peer.clone());
        }
        let is_idle = |it: &mut Arc<Peer>| now - lock(&it.state).used >= FORGET_AFTER;
        let known = self
            .origins
            .entry(key, now, fresh, is_idle, |it| it.clone());
        Ok(known.unwrap_or_else(fresh))
    }
}

impl Replacements {
    fn client(&self, target: Option<&Target>, now: Instant) -> Result<Client, Error> {
        if target.is_some() {
            return self.settings.client(target);
        }
        let spare = &mut *lock(&self.spare);
        match spare {
            Some((client, made)) if now - *made < REPLACE_INTERVAL => Ok(client.clone()),
            _ => Ok(spare.insert((self.settings.client(None)?, now)).0.clone()),
        }
    }
}

impl Peer {
    fn new(
        client: Client,
        target: Option<Target>,
        replacements: Option<Arc<Replacements>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            target,
            replacements,
            state: Mutex::new(State::new(client, Instant::now())),
        })
    }

    /// Gives an attempt its client, which is a new one if the old is suspect.
    pub(super) fn start(self: Arc<Self>, is_retry: bool, now: Instant) -> (Client, Watch) {
        let mut state = lock(&self.state);
        if let Some(replacements) = &self.replacements
            && state.is_due(is_retry, now)
            && let Ok(client) = replacements.client(self.target.as_ref(), now)
        {
            *state = State {
                generation: state.generation + 1,
                replaced: Some(now),
                ..State::new(client, now)
            };
        }
        state.used = now;
        state.silent_since.get_or_insert(now);
        let (client, generation) = (state.client.clone(), state.generation);
        drop(state);
        let watch = Watch {
            peer: self,
            generation,
            started: now,
            end: End::TimedOut,
        };
        (client, watch)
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

impl Watch {
    pub(super) fn end(mut self, result: &Result<Response, Error>) {
        self.end = match result {
            Ok(response) => End::Answered {
                is_server_error: response.status().is_server_error(),
            },
            Err(error) if error.is_timeout() && !error.is_connect() => End::TimedOut,
            Err(_) => End::Failed,
        };
    }
}

impl Drop for Watch {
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
