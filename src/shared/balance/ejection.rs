//! When an endpoint is ejected, and the user's figures for that.

use std::time::Duration;

use super::member::Member;
use super::pool::Pool;
use crate::rt::Instant;
use crate::shared::health::probes::ProbeConfig;
use crate::shared::health::routes::Routes;
use crate::shared::{Key, Verdict};

/// The other endpoints need this many results together to be a measure for an outlier.
const OUTLIER_PEER_RESULTS: u32 = 20;
/// Where even the best of the others fails this often, a run of failures is chance.
const COMMON_FAILURE_RATE: f64 = 0.25;

/// When an endpoint is ejected, and how it is probed. Give it to
/// [`Endpoints::ejection`](crate::Endpoints::ejection).
///
/// An endpoint is ejected when no connection to it can be made, when it fails routes that other
/// endpoints serve, or when no route works on it. A route that fails on every endpoint, while other
/// routes work, ejects none. The [manual](crate::manual::replicas#ejection) has the rules.
///
/// ```
/// use tower_safe_retry::{Ejection, Endpoints};
///
/// let endpoints = Endpoints::new(["http://a", "http://b"])?.ejection(Ejection::new().failures(10));
/// # Ok::<(), tower_safe_retry::EndpointError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Ejection {
    pub(crate) failures: u32,
    pub(crate) probes: ProbeConfig,
    outlier_failures: u32,
    outlier_factor: f64,
    outlier_margin: f64,
}

impl Ejection {
    /// The default figures.
    pub fn new() -> Self {
        let max = Duration::from_secs(4);
        Self {
            failures: 5,
            probes: ProbeConfig::new(Duration::from_secs(1), max, max),
            outlier_failures: 10,
            outlier_factor: 3.0,
            outlier_margin: 0.15,
        }
    }

    /// Sets how many failures in a row eject an endpoint. Default 5; zero counts as 1.
    pub fn failures(mut self, count: u32) -> Self {
        self.failures = count.max(1);
        self
    }

    /// Sets the time between probes, which doubles from `first` up to `max`. Default 1 to 4 s.
    ///
    /// Less than 1 ms counts as 1 ms.
    pub fn probe_interval(mut self, first: Duration, max: Duration) -> Self {
        self.probes = ProbeConfig::new(first, max, max);
        self
    }

    /// Sets how many of its last 64 results an outlier has failed. Default 10; above 64, none is one.
    pub fn outlier_failures(mut self, count: u32) -> Self {
        self.outlier_failures = count.max(1);
        self
    }

    /// An outlier fails more often than the other endpoints times this factor, plus the margin.
    /// Default 3; less than 1 counts as 1.
    pub fn outlier_factor(mut self, factor: f64) -> Self {
        self.outlier_factor = factor.max(1.0);
        self
    }

    /// Sets that margin, as a share of the results. Default 0.15; less than 0 counts as 0.
    pub fn outlier_margin(mut self, share: f64) -> Self {
        self.outlier_margin = share.max(0.0);
        self
    }

    /// Why the member at `index`, which has just failed this `route`, is to be ejected, if it is.
    pub(crate) fn reason(
        &self,
        pool: &Pool,
        index: usize,
        (route, routes): (Key, &Routes),
        now: Instant,
    ) -> Option<&'static str> {
        let (own, health) = (&pool[index], &pool[index].health);
        let (recent, peers) = (health.recent, || {
            pool.peers(index).map(|it| it.health.recent)
        });

        let best = peers().map(|peer| peer.rate()).min_by(f64::total_cmp);
        let is_chance =
            health.last != Verdict::Down && recent.rate() < 1.0 && best > Some(COMMON_FAILURE_RATE);
        let has_run = health.failures(route) >= self.failures && !is_chance;

        let count: u32 = peers().map(|peer| peer.count).sum();
        let usual = f64::from(peers().map(|peer| peer.failures()).sum::<u32>()) / f64::from(count);
        let is_outlier = recent.failures() >= self.outlier_failures
            && count >= OUTLIER_PEER_RESULTS
            && recent.rate() > usual * self.outlier_factor + self.outlier_margin;

        // The last endpoint that answers is kept for the routes that work.
        let is_usable = |it: &Member| {
            it.endpoint.key != own.endpoint.key && !it.is_silent(routes.patience(route), now)
        };
        let is_needed = || routes.any_works(now) && !pool.ready().any(is_usable);
        let reason = match health.last {
            _ if !has_run => "it fails far more often than the others",
            Verdict::Down => "no connection can be made",
            Verdict::Unavailable => "it is unavailable or does not answer",
            _ => "it answers with errors",
        };
        (!health.is_ejected() && (has_run || is_outlier) && !is_needed()).then_some(reason)
    }
}

impl Default for Ejection {
    fn default() -> Self {
        Self::new()
    }
}
