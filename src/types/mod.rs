//! Plain data: the request's head, extensions, classes, the report, events and the error.

mod class;
mod erased;
mod error;
mod event;
mod extension;
mod head;
mod header;
mod hook;
mod marker;
mod origin;
mod priority;
mod redact;
mod report;
mod result;
#[cfg(feature = "serde")]
mod serialize;
mod state;
mod tier;

pub use self::class::{Class, ErrorClass, ErrorKind};
pub(crate) use self::erased::Erased;
pub use self::error::Error;
pub(crate) use self::error::timed_out;
pub(crate) use self::event::shown;
pub use self::event::{Event, EventKind};
pub use self::extension::{Attempt, Deadline, Idempotency, PreviouslySent};
pub(crate) use self::extension::{CallId, Resend};
pub use self::head::RequestHead;
pub(crate) use self::head::{Likeness, UriText};
pub(crate) use self::header::set_header;
pub(crate) use self::hook::Hook;
pub use self::marker::{NotSent, RetryAfter};
pub use self::origin::EndpointError;
pub(crate) use self::origin::{Origin, parse_authority};
pub use self::priority::Priority;
pub(crate) use self::redact::{could_be_token, mask_path};
pub(crate) use self::report::FindReport;
pub use self::report::{AttemptRecord, HasReport, Outcome, Report};
pub use self::result::AttemptResult;
pub use self::state::{
    BudgetSnapshot, CircuitSnapshot, EndpointSnapshot, FleetSnapshot, QuotaSnapshot, Snapshot,
    State, StateChange,
};
pub(crate) use self::tier::{Tier, TierPin};
