//! Pure readers of one request or one result: is it idempotent, is the failure transient, did the
//! request arrive, and how long is the wait. Nothing here keeps state or reads the clock.

mod credentials;
mod error;
mod events;
pub(crate) mod grpc;
mod idempotency;
mod range;
mod redirect;
mod refusal;
mod response;
mod stream;
mod wait;

pub(crate) use self::credentials::{ACCOUNT_HEADERS, credential_headers, without_credentials};
#[cfg(feature = "test-util")]
pub(crate) use self::error::MockRefused;
pub use self::error::classify_error;
pub(crate) use self::error::{
    Evidence, Unwrapper, classify_with, find_cause, named_uri, redact_error, wait_in,
};
pub(crate) use self::events::{BYTE_ORDER_MARK, Block, Boundaries};
pub(crate) use self::idempotency::{
    IdempotencyRules, KeyLines, Methods, Safety, is_key, only_reads,
};
pub(crate) use self::range::{ObjectVersion, Part, content_length, wants_identity};
pub(crate) use self::redirect::is_unfinished;
pub(crate) use self::refusal::{is_hopeless_limit, retry_delay, searchable};
pub use self::response::classify_response;
pub(crate) use self::response::{forbids_retry, is_unauthenticated, transient_unless_refused};
pub(crate) use self::stream::{Stream, asks_for_stream, is_watch};
pub(crate) use self::wait::{
    Count, MAX_QUOTAS, Quotas, Wait, has_retry_after, quotas, server_wait, time_left,
};
#[cfg(feature = "grpc-config")]
pub(crate) use self::wait::{SECOND, decimal};
