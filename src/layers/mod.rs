//! The I/O: the layers and their futures.

/// The three accessors that every tower middleware has.
macro_rules! accessors {
    () => {
        /// Returns a reference to the inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// Returns a mutable reference to the inner service.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Consumes this service and returns the inner one.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}

mod bearer;
mod buffer;
mod deadline;
mod per_endpoint;
mod ready;
mod reconcile;
mod resume;
mod retry;
mod run;
mod trailers;

pub use self::bearer::{Bearer, BearerLayer, Token};
pub(crate) use self::buffer::BufferPlan;
pub use self::buffer::{BufferResponse, BufferResponseFuture, BufferResponseLayer};
pub use self::deadline::{DeadlineFuture, DeadlineLayer, DeadlineService};
pub use self::per_endpoint::{Dial, PerEndpoint, PerEndpointFuture, Target};
pub(crate) use self::ready::until_ready;
pub use self::reconcile::{Lookup, Reconcile, ReconcileLayer};
pub use self::resume::{Resume, ResumeFuture, ResumeLayer, ResumedBody};
pub use self::retry::future::ResponseFuture;
pub use self::retry::{SafeRetry, SafeRetryLayer};
pub use self::trailers::{Trailers, TrailersBody, TrailersFuture, TrailersLayer};
