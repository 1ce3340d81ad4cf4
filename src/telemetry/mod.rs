//! What events become: lines of the log, spans and metrics. Nothing here decides anything.

mod log;
#[cfg(feature = "metrics-0_25")]
mod metrics;
mod mistake;
mod span;

pub(crate) use self::log::{log_giving_up, log_retry};
#[cfg(feature = "metrics-0_25")]
pub(crate) use self::metrics::{CallMetrics, Metrics};
pub(crate) use self::mistake::{Mistake, Warnings};
pub(crate) use self::span::{TrailingSpan, end_span, start_span};

/// The settings of a policy that say what is reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct Telemetry {
    pub(crate) has_spans: bool,
    pub(crate) hides_paths: bool,
    pub(crate) warnings: Warnings,
    #[cfg(feature = "metrics-0_25")]
    pub(crate) metrics: Option<std::sync::Arc<Metrics>>,
}

impl Telemetry {
    /// Whether even a success at the first attempt is reported.
    pub(crate) fn sees_every_call(&self) -> bool {
        #[cfg(feature = "metrics-0_25")]
        if self.metrics.is_some() {
            return true;
        }
        self.has_spans
    }
}
