//! When an endpoint is ejected, and the user's figures for that.

use std::time::Duration;

use crate::shared::health::probes::ProbeConfig;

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
///
/// | Rule | Default | Setter of `Ejection` |
/// |---|---|---|
/// | It is ejected after so many failures in a row, on all routes or on one. They do not count while every other endpoint fails over 25%. | 5 | `failures` |
/// | It is also ejected after so many failures among its last 64 results, | 10 | `outlier_failures` |
/// | if its failure rate is above that of the others times a factor, plus a margin. | 3; 0.15 | `outlier_factor`; `outlier_margin` |
/// | If there is a fallback, the whole primary tier is ejected when 20 calls of quick routes have failed or hung there, with no other answer, and they have kept coming for so long. After 20 failures, it waits only until answers are overdue. One success brings it back. | 5 s | |
/// | One probe goes at a time, at an interval that doubles. One success brings the endpoint back. | 1 to 4 s | `probe_interval` |
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Ejection {
    pub(crate) failures: u32,
    pub(crate) probes: ProbeConfig,
    pub(crate) outlier_failures: u32,
    pub(crate) outlier_factor: f64,
    pub(crate) outlier_margin: f64,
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
}

impl Default for Ejection {
    fn default() -> Self {
        Self::new()
    }
}
