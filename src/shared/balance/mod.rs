//! Load balancing: the power of two choices (Mitzenmacher, 1996) over peak-EWMA latency, as in Finagle
//! and tower, with outlier ejection as in Envoy.
//!
//! It is part of the retry layer because only that knows which endpoints a call has tried, and in which
//! tier a write may have been applied. This file has the user's handle, `balancer` the list,
//! `status` what the results show of each endpoint, and `choice` where an attempt goes.
//!
//! The layer draws two endpoints at random, and takes the one with the lower latency times requests in
//! flight. It leaves out those that are ejected or that this call has tried. While the endpoints are
//! healthy, the cost of a choice does not grow with their number.
//!
//! - Latency is a moving average over 10 s that follows a peak at once (peak EWMA). Two latencies that
//!   differ by less than a factor of two count as equal.
//! - A failure counts as three times the median latency of the others, and a new endpoint starts at that
//!   median.
//! - An answer such as 404 or 429 does not make an endpoint look fast. It gets no more calls than by chance
//!   until it has a success.
//! - A slow endpoint is tried again as its latency decays. One that is 20 times slower gets at most about
//!   one call in 30.
//! - With reqwest, `ResumeLayer` or `TrailersLayer`, a successful response counts as in flight until its
//!   body ends, unless that has a stated length of up to 64 KiB.

pub(super) mod balancer;
pub(super) mod choice;
pub(super) mod clients;
pub(super) mod directory;
pub(super) mod discovery;
pub(super) mod ejection;
pub(super) mod endpoint;
pub(super) mod health;
pub(super) mod load;
pub(super) mod member;
pub(super) mod outliers;
pub(super) mod placement;
pub(super) mod pool;
pub(super) mod rank;
pub(super) mod status;
pub(super) mod traffic;
pub(super) mod trailing;
pub(super) mod trials;
pub(super) mod unanswered;

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use arc_swap::{ArcSwap, Guard};
use tower::BoxError;

use self::balancer::Balancer;
use self::directory::Directory;
use self::discovery::{Discovery, Lookup, MAX_ENDPOINTS};
use super::{Ejection, Key};
use crate::sync::lock;
use crate::types::{EndpointError, Erased, Origin, Tier, parse_authority};

/// The replicas of one service, for [`Policy::endpoints`](crate::Policy::endpoints).
///
/// The layer writes an endpoint's origin into the URI of each attempt. It does so for a request
/// whose URI has no authority, or names a listed endpoint or the set's [name](Self::named). Any
/// other request passes as it is, so its credentials never go to another host. A `Host` header that
/// you set is kept.
///
/// Each attempt goes to the better of two random endpoints, by latency and by attempts in flight.
/// A retry goes to one that the call has
/// not tried, without a backoff. An endpoint that keeps failing is [ejected](Ejection), and probed until it has
/// recovered. The [manual](crate::manual::replicas) has the exact rules.
///
/// Clones share the list and the health of its endpoints.
///
/// ```
/// use tower_safe_retry::{Endpoints, Policy, SafeRetryLayer};
///
/// let endpoints = Endpoints::new(["http://a:80", "http://b:80"])?.fallback(["https://dr.example.test"])?;
/// let layer = SafeRetryLayer::new(Policy::new().endpoints(endpoints.clone()));
///
/// // Later, from service discovery:
/// endpoints.replace(["http://a:80", "http://c:80"])?;
/// # Ok::<(), tower_safe_retry::EndpointError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Endpoints(Erased<Arc<Mutex<Balancer>>>, Arc<ArcSwap<Directory>>);

// The directory is replaced whole, so a panic cannot leave it half changed.
impl UnwindSafe for Endpoints {}
impl RefUnwindSafe for Endpoints {}

impl Endpoints {
    /// A set of up to 4,096 primary endpoints, each written as `http://host:port` or `https://host`.
    ///
    /// An origin that is listed twice counts once.
    ///
    /// # Errors
    ///
    /// If the list is empty or too long, or an entry is not an HTTP origin.
    pub fn new(origins: impl IntoIterator<Item: ToString>) -> Result<Self, EndpointError> {
        let endpoints = Self::of(Balancer::new());
        endpoints.replace(origins)?;
        Ok(endpoints)
    }

    /// The endpoints at the addresses of a name, such as `https://orders.shop.svc:8443`.
    ///
    /// It looks the name up every 5 s, and soon after an endpoint is down. A lookup that fails keeps the
    /// last list. A name that has had no address for a minute loses it. Calls wait while there is none.
    /// The lookups run on a task that ends with the last clone of this set.
    ///
    /// The origin also [names](Self::named) the set. For TLS, put a [`PerEndpoint`](crate::PerEndpoint)
    /// inside the retry layer. The manual has [a guide](crate::manual::guides::kubernetes).
    ///
    /// # Errors
    ///
    /// If `origin` is not an HTTP origin.
    #[cfg(feature = "dns")]
    pub fn resolve(origin: &str) -> Result<Self, EndpointError> {
        Self::resolve_with(origin, discovery::system_lookup)
    }

    /// Like [`resolve`](Self::resolve), with a `resolver` of your own. It is given the host.
    ///
    /// For a name that does not exist, return no addresses. An error of the system's resolver or of
    /// hickory that says so counts the same. A lookup that panics or takes over 10 s has failed.
    ///
    /// ```no_run
    /// use tower::BoxError;
    /// use tower_safe_retry::Endpoints;
    ///
    /// #[tokio::main]
    /// async fn main() -> Result<(), BoxError> {
    ///     let resolver = hickory_resolver::Resolver::builder_tokio()?.build()?;
    ///     let endpoints = Endpoints::resolve_with("https://orders.shop.svc:8443", move |host| {
    ///         let resolver = resolver.clone();
    ///         async move { resolver.lookup_ip(host).await.map(|found| found.iter().collect::<Vec<_>>()) }
    ///     })?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `origin` is not an HTTP origin.
    pub fn resolve_with<F, A, E>(
        origin: &str,
        resolver: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Result<Self, EndpointError>
    where
        F: Future<Output = Result<A, E>> + Send + 'static,
        A: IntoIterator<Item = IpAddr>,
        E: Into<BoxError>,
    {
        let endpoints = Self::unresolved(origin, resolver)?;
        drop(endpoints.lock_for_call());
        Ok(endpoints)
    }

    /// Like [`resolve_with`](Self::resolve_with), but the lookups start with the first call.
    pub(crate) fn unresolved<F, A, E>(
        origin: &str,
        resolver: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Result<Self, EndpointError>
    where
        F: Future<Output = Result<A, E>> + Send + 'static,
        A: IntoIterator<Item = IpAddr>,
        E: Into<BoxError>,
    {
        let resolver = move |host| -> Lookup {
            let lookup = resolver(host);
            Box::pin(async { Ok(lookup.await.map_err(Into::into)?.into_iter().collect()) })
        };
        let (name, mut balancer) = (Origin::parse(origin)?, Balancer::new());
        // With its port, so that the name does not stand for the host's other ports too.
        let authority = format!("{}:{}", name.authority.host(), name.port()).parse();
        balancer.set_name(authority.unwrap_or(name.authority.clone()));
        balancer.discovery = Some(Discovery::new(name.into(), Arc::new(resolver)));
        Ok(Self::of(balancer))
    }

    /// Sets the endpoints that a call uses only when no primary one is left for it.
    ///
    /// A write that may have been applied never moves between the two tiers, since another region
    /// may not know its idempotency key.
    ///
    /// A request loses its credentials on the way there, since the fallback may be another provider.
    /// Give that tier [its own](crate::manual::replicas#credentials-for-a-fallback), or else
    /// [share them](Self::share_credentials).
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn fallback(
        self,
        origins: impl IntoIterator<Item: ToString>,
    ) -> Result<Self, EndpointError> {
        self.set(Tier::Fallback, origins)?;
        Ok(self)
    }

    /// Lets a request keep its credentials when it moves to the other tier. Off by default.
    ///
    /// Use it if the [fallback](Self::fallback) is the same service, as in another region.
    ///
    /// Without it, the request keeps its idempotency key, and loses these:
    ///
    /// | Removed | Which |
    /// |---|---|
    /// | headers | `cookie`, those that pacing knows, other usual ones such as `x-auth-token`, and any that is marked as sensitive |
    /// | default headers of the client from `build` | the same ones. reqwest cannot leave them out, so they are sent empty. |
    /// | in the URL | user info; parameters such as `access_token`, `api_key` and `signature`; `key`, `token`, `secret` or `auth` if its value looks like a token |
    pub fn share_credentials(self, share: bool) -> Self {
        self.lock().set_shares_credentials(share);
        self
    }

    /// Gives the set a logical name, such as `orders`, for use in URIs like `http://orders/path`.
    ///
    /// The name is never resolved. It suits clients that need an absolute URL, as reqwest does. A name
    /// without a port stands for every port. Under [`PerEndpoint`](crate::PerEndpoint), it is the name for
    /// which the certificate of an endpoint that is an IP address must be valid.
    ///
    /// # Errors
    ///
    /// If `name` is not a host with an optional port.
    pub fn named(self, name: &str) -> Result<Self, EndpointError> {
        let host = match name.contains("://") {
            true => Origin::parse(name)?.authority,
            false => {
                parse_authority(name.trim()).map_err(|rule| EndpointError::invalid(name, rule))?
            }
        };
        self.lock().set_name(host);
        Ok(self)
    }

    /// Replaces the default [`Ejection`]. With `None`, no endpoint is ejected, so a fallback gets only
    /// retries. One that fails still counts as slow.
    pub fn ejection(self, ejection: impl Into<Option<Ejection>>) -> Self {
        self.lock().status.set_ejection(ejection.into());
        self
    }

    /// Replaces the primary endpoints, for every layer that uses this set.
    ///
    /// An endpoint that stays keeps its health. Attempts that are running finish where they are.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The set is then unchanged.
    pub fn replace(&self, origins: impl IntoIterator<Item: ToString>) -> Result<(), EndpointError> {
        self.set(Tier::Primary, origins)
    }

    fn of(balancer: Balancer) -> Self {
        balancer.publish();
        let directory = balancer.directory.clone();
        let balancer = Arc::new(Mutex::new(balancer));
        Self(Erased::new(balancer), directory)
    }

    pub(super) fn directory(&self) -> Guard<Arc<Directory>> {
        self.1.load()
    }

    /// Locks the set, and sees that its lookups run. It may have been made outside this runtime.
    pub(super) fn lock_for_call(&self) -> MutexGuard<'_, Balancer> {
        let mut balancer = self.lock();
        if let Some(discovery) = &mut balancer.discovery {
            discovery.run(|| {
                let set = self.downgrade();
                move |origins| _ = set.upgrade().map(|set| lock(&set).resolved(origins))
            });
        }
        balancer
    }

    pub(super) fn inherit(&self, old: &Self) {
        // Copied first, since both may be the same set.
        let copy = old.lock().copy();
        self.lock().inherit(copy);
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn downgrade(&self) -> Weak<Mutex<Balancer>> {
        Arc::downgrade(&self.0)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Balancer> {
        lock(&self.0)
    }

    fn set(
        &self,
        tier: Tier,
        origins: impl IntoIterator<Item: ToString>,
    ) -> Result<(), EndpointError> {
        let origins = origins.into_iter().take(MAX_ENDPOINTS + 1);
        let origins = origins.map(|text| Origin::parse(&text.to_string()));
        let mut origins = origins.collect::<Result<Vec<_>, _>>()?;
        let list = ["primary", "fallback"][tier as usize];
        let invalid = |rule| EndpointError::new(format!("the list of {list} endpoints {rule}"));
        match origins.len() {
            0 => return Err(invalid("is empty")),
            1..=MAX_ENDPOINTS => {}
            _ => return Err(invalid("has more than 4,096 entries")),
        }
        let mut seen = HashSet::new();
        origins.retain(|origin| seen.insert(Key::of_uri(origin.uri())));
        self.lock().replace(tier, origins);
        Ok(())
    }
}

impl fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let balancer = self.lock();
        let list = |tier| balancer.origins(tier).collect::<Vec<_>>();
        let mut fields = f.debug_struct("Endpoints");
        fields.field("primary", &list(Tier::Primary));
        fields.field("fallback", &list(Tier::Fallback));
        if balancer.status.ejection != Some(Ejection::new()) {
            fields.field("ejection", &balancer.status.ejection);
        }
        if balancer.shares_credentials {
            fields.field("share_credentials", &true);
        }
        fields.finish_non_exhaustive()
    }
}
