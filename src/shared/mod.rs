//! All state that calls share. A policy has it as [`Limits`], and a call reaches most of it through its [`Stages`].
//!
//! Start with `admission`, which has the stages of one attempt in order. Each folder is one mechanism.

mod admission;
mod attempt;
mod balance;
mod breaker;
mod budget;
mod changes;
mod gate;
mod handle;
mod health;
mod key;
mod latency;
mod limits;
mod log_limiter;
mod memory;
mod open;
mod pacing;
mod pause;
mod precedence;
mod reload;
mod scope;
mod shutdown;
mod snapshot;
mod stages;
mod table;
mod tiers;

pub(crate) use self::admission::STAGES;
pub(crate) use self::attempt::{Candidate, Cause, Feedback, Refusals, Verdict};
pub use self::balance::Endpoints;
pub(crate) use self::balance::clients::Clients;
#[cfg(all(feature = "dns", feature = "serde"))]
pub(crate) use self::balance::discovery::system_lookup;
pub use self::balance::ejection::Ejection;
pub use self::balance::placement::Placement;
pub(crate) use self::balance::trailing::TrailingVerdict;
pub use self::breaker::Breaker;
pub use self::budget::Budget;
#[cfg(feature = "grpc-config")]
pub(crate) use self::budget::throttle::TOKEN;
pub(crate) use self::budget::throttle::Throttle;
pub(crate) use self::budget::{Receipt, RetryToken};
pub(crate) use self::health::check::HealthCheck;
pub(crate) use self::key::Key;
pub(crate) use self::limits::Limits;
pub(crate) use self::log_limiter::LogLine;
pub(crate) use self::memory::{MemoryLease, ReplayMemory};
pub(crate) use self::open::FollowsBody;
pub use self::open::OpenResponse;
#[cfg(any(feature = "redis", feature = "test-util"))]
pub use self::pacing::Fleet;
#[cfg(feature = "redis")]
pub use self::pacing::FleetError;
pub use self::pacing::Pacing;
pub(crate) use self::pacing::Timing;
#[cfg(feature = "serde")]
pub(crate) use self::pacing::Unit;
pub(crate) use self::pause::waits::Waits;
pub(crate) use self::pause::{Pause, SharedPauses};
pub(crate) use self::precedence::{GivenCost, going_first};
pub(crate) use self::scope::{CallInfo, CallName, PacingId, Scope, Throttling};
pub use self::shutdown::Shutdown;
pub(crate) use self::shutdown::ShutdownListener;
pub(crate) use self::stages::{
    Admission, Caller, Entry, FirstStage, Forecast, Installed, OutageWait, StageParams, StageState,
    Stages,
};
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
pub(crate) use self::table::Table;
