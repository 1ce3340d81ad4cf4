//! Follows the addresses of a name, and holds calls until the first are known.
//!
//! | Case | What happens |
//! |---|---|
//! | normally | The name is looked up every 5 s. |
//! | an endpoint is down, or all fail, seem to hang or turn each call down | It is looked up at once, but at most twice a second. While each answer differs from the last, three lookups in a row may come sooner. |
//! | a lookup fails or takes over 10 s | The last list stays, and one warning is logged. |
//! | the name does not exist, or has no address | The same for a minute. Then the list is empty, since other pods may get those addresses. |
//! | there is no address to go to | After the first lookup, calls go to the fallback. Without one they wait unsent: for 45 s at most, or as long as `wait_for_ready` says. |
//! | an address leaves | It gets no new attempts. Those that it has finish. Its client is kept for a minute, in case it returns. |

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tower::BoxError;

use super::endpoint::Endpoint;
use super::member::Member;
use crate::rt::{Aborted, Instant, Task, isolated, sleep, timeout};
use crate::shared::GivenCost;
use crate::shared::Key;
use crate::shared::gate::{Answer, Gate, Queue, QueuePolicy, WaiterState};
use crate::types::Origin;

pub(crate) const MAX_ENDPOINTS: usize = 4_096;
/// The shortest and the usual time between two lookups.
const INTERVAL: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];
/// Some resolvers answer with a part of the addresses in turn. So while the answers change, this many
/// lookups in a row need not wait that shortest time.
const QUICK_LOOKUPS: u32 = 3;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// A name that has had no address for this long loses its list. A shorter gap may be a fault of
/// the DNS, but an address that its pod has given up is soon given to another.
pub(crate) const LONGEST_ABSENCE: Duration = Duration::from_secs(60);

/// How resolvers say that a name does not exist or has no address: those of glibc, musl and macOS,
/// and hickory. std gives these errors no kind, so only their text tells them from a failed lookup.
const ABSENT: [&str; 6] = [
    "Name or service not known",
    "No address associated with",
    "Name does not resolve",
    "Name has no usable address",
    "nodename nor servname provided",
    "no records found",
];

/// The same on Windows: `WSAHOST_NOT_FOUND` and `WSANO_DATA`.
const ABSENT_CODES: [i32; 2] = [11_001, 11_004];

/// An address that leaves keeps its clients this long, since it may be in a later answer again.
/// At most so many addresses are kept.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MAX_KEPT: usize = 4 * MAX_ENDPOINTS;

const MAX_WAITING: usize = 100_000;

pub(crate) type Lookup = Pin<Box<dyn Future<Output = Result<Vec<IpAddr>, BoxError>> + Send>>;
pub(crate) type Resolver = dyn Fn(String) -> Lookup + Send + Sync;

/// The lookups of one set. Dropping this ends them.
pub(crate) struct Discovery {
    name: Arc<Origin>,
    resolver: Arc<Resolver>,
    hurry: Arc<Notify>,
    task: Option<Task>,
    /// The endpoints of the latest answers, and when each was last in one.
    recent: HashMap<Key, (Arc<Endpoint>, Instant)>,
    pub(crate) first_answer: Arc<Gate<FirstAnswer>>,
}

/// The queue policy for calls that are made before there is any address. It has the time of that answer.
pub(crate) struct FirstAnswer(Option<Instant>);

impl Discovery {
    pub(crate) fn new(name: Arc<Origin>, resolver: Arc<Resolver>) -> Self {
        Self {
            name,
            resolver,
            hurry: Arc::default(),
            task: None,
            recent: HashMap::new(),
            first_answer: Gate::new(FirstAnswer(None)),
        }
    }

    /// Sees that the lookups go on for as long as the current runtime does. The first time, `listener`
    /// makes the function that is given each answer, or `None` if a lookup fails.
    pub(crate) fn run<F>(&mut self, listener: impl FnOnce() -> F)
    where
        F: Fn(Option<Vec<Origin>>) + Clone + Send + Sync + 'static,
    {
        let task = self.task.get_or_insert_with(|| {
            let (name, resolver) = (self.name.clone(), self.resolver.clone());
            let (hurry, tell) = (self.hurry.clone(), listener());
            Task::new(move || follow(name.clone(), resolver.clone(), hurry.clone(), tell.clone()))
        });
        task.join();
    }

    /// Gives the `members` of an answer the endpoints that their addresses have lately had.
    pub(crate) fn reuse(&mut self, members: &mut [Member], now: Instant) {
        self.recent.retain(|_, (_, seen)| now - *seen < KEPT_FOR);
        for Member { endpoint, .. } in members {
            if let Some((earlier, _)) = self.recent.remove(&endpoint.key) {
                *endpoint = earlier;
            }
            if self.recent.len() < MAX_KEPT {
                self.recent.insert(endpoint.key, (endpoint.clone(), now));
            }
        }
    }

    pub(crate) fn host(&self) -> &str {
        self.name.authority.host()
    }

    /// Asks for a lookup soon, because the list may be out of date.
    pub(crate) fn hurry(&self) {
        self.hurry.notify_one();
    }

    /// Makes the calls that wait for the first addresses look again, because a reload has replaced the set.
    pub(crate) fn wake_all(&self) {
        self.first_answer.update(|_, queue| queue.offer_all());
    }

    /// Lets the calls go that wait for addresses, or else makes later ones wait again.
    pub(crate) fn set_resolved(&self, is_resolved: bool) {
        let since = |rule: &FirstAnswer| is_resolved.then(|| rule.0.unwrap_or_else(Instant::now));
        self.first_answer.update(|rule, _| rule.0 = since(rule));
    }
}

impl QueuePolicy for FirstAnswer {
    /// Until when the call can wait.
    type Request<'a> = Instant;
    type Permit = ();

    fn next_turn(&self, _: usize, _: GivenCost) -> Option<Instant> {
        self.0
    }

    fn admit(
        &mut self,
        until: &mut Instant,
        status: WaiterState,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<()> {
        let has_room = status != WaiterState::Outside || queue.len() < MAX_WAITING;
        match self.0 {
            Some(_) => Answer::Go(()),
            None if has_room && now < *until => Answer::Wait(*until),
            None => Answer::Reject(INTERVAL[1]),
        }
    }
}

async fn follow(
    name: Arc<Origin>,
    resolver: Arc<Resolver>,
    hurry: Arc<Notify>,
    tell: impl Fn(Option<Vec<Origin>>),
) {
    let (mut has_failed, mut pause) = (false, INTERVAL[0]);
    let (mut last, mut hurried) = (None, 0_u32);
    loop {
        let found = look_up(&name, resolver.clone()).await;
        let fault = match &found {
            Ok(origins) if origins.is_empty() => Some("the name has no addresses".into()),
            other => other.as_ref().err().cloned(),
        };
        let answer = Key::of(&Vec::from_iter(found.iter().flatten().map(Origin::as_str)));
        let is_new = fault.is_none() && last.replace(answer).is_some_and(|it| it != answer);
        if is_new {
            // It has been asked for because of the old addresses.
            pin!(hurry.notified()).enable();
        }
        tell(found.ok());
        pause = if fault.is_none() { INTERVAL[1] } else { pause };
        if let Some(reason) = fault.as_ref().filter(|_| !has_failed) {
            tracing::warn!(target: "tower_safe_retry", origin = name.as_str(), reason, "lookup failed");
        }
        has_failed = fault.is_some();
        let least = INTERVAL[0] * u32::from(!is_new || hurried >= QUICK_LOOKUPS);
        sleep(least).await;
        let is_hurried = timeout(pause - least, hurry.notified()).await.is_some();
        hurried = hurried.saturating_add(1) * u32::from(is_hurried);
        pause = INTERVAL[1].min(pause * 2);
    }
}

/// The origins at the addresses of a `name`, or why the lookup has failed.
async fn look_up(name: &Origin, resolver: Arc<Resolver>) -> Result<Vec<Origin>, String> {
    let host = name.bare_host().to_owned();
    let mut addresses = match isolated(LOOKUP_TIMEOUT, async move { resolver(host).await }).await {
        Ok(Err(error)) if is_absence(&error) => Vec::new(),
        Ok(found) => found.map_err(|error| error.to_string())?,
        Err(Aborted::Panicked) => return Err("the resolver has panicked".into()),
        Err(Aborted::TimedOut) => return Err("the resolver has not answered in time".into()),
    };
    addresses.sort_unstable();
    addresses.dedup();
    addresses.truncate(MAX_ENDPOINTS);
    let sockets = addresses.iter().map(|it| SocketAddr::new(*it, name.port()));
    let origins = sockets.map(|it| Origin::parse(&format!("{}://{it}", name.scheme)));
    Ok(origins.flatten().collect())
}

/// Whether the resolver has answered that the name has no address, rather than failed to answer.
fn is_absence(error: &BoxError) -> bool {
    let code = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    let text = error.to_string();
    code.is_some_and(|code| ABSENT_CODES.contains(&code))
        || ABSENT.iter().any(|words| text.contains(words))
}

/// The system's resolver, as tokio runs it.
#[cfg(feature = "dns")]
pub(crate) async fn system_lookup(host: String) -> std::io::Result<Vec<IpAddr>> {
    let found = tokio::net::lookup_host((host, 0)).await?;
    Ok(found.map(|address| address.ip()).collect())
}
