//! The call of the retry layer, in whichever size it has.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::attempt::RunningAttempt;
use super::first::FirstAttempt;
use super::nested::Entered;
use super::{Call, CallSpec, OuterAttempt, Transport};
use crate::body::Upload;
use crate::message::{Incoming, Outgoing};
use crate::rt::{Instant, Timer};
use crate::shared::{Admission, Placement};
use crate::types::Error;

/// A [`FirstAttempt`] until that has to grow, and then a [`Call`]. After a success it may be neither.
///
/// Only methods that are not generic drop them, so that each user of the layer does not get a copy of that code.
pub(crate) struct LazyCall {
    first: ManuallyDrop<Option<Box<FirstAttempt>>>,
    full: ManuallyDrop<Option<Box<Call>>>,
}

impl LazyCall {
    pub(crate) fn new(first: Box<FirstAttempt>) -> Self {
        let spec = &first.base.spec;
        // These share their attempts with another call, and so need to count them.
        let is_shared = spec.rules.resend.is_some() || OuterAttempt::is_around(spec);
        let (first, full) = (ManuallyDrop::new(Some(first)), ManuallyDrop::new(None));
        let mut call = Self { first, full };
        if let Some(Call { base, .. }) = is_shared.then(|| call.grow()).flatten() {
            base.nesting.join(&base.spec);
        }
        call
    }

    /// Lets the first attempt go, to an inner service that is ready and to any endpoint.
    /// Or else notes what it waits for.
    pub(crate) fn admit(&mut self, now: Instant) -> Option<Option<Placement>> {
        let Some(first) = self.first.as_mut().filter(|first| first.may_ask(now)) else {
            return self.grow()?.admit(true, now);
        };
        if !first.has_limits() {
            return Some(None);
        }
        match first.admit(now) {
            Admission::Go(placement) => return Some(placement),
            admission => self.grow()?.hold(admission, now),
        }
        None
    }

    /// Completes the `request` of the first attempt. Send it while the result is held.
    pub(crate) fn start(
        &mut self,
        placement: Option<Placement>,
        upload: Upload,
        request: &mut impl Outgoing,
        now: Instant,
    ) -> Option<Entered<'_>> {
        match &mut *self.first {
            Some(first) => Some(first.start(placement, upload, request, now)),
            None => Some(
                self.full
                    .as_mut()?
                    .start(RunningAttempt::new(placement, upload, now), request),
            ),
        }
    }

    /// Runs the call to its end. `close` takes the last response out of the transport.
    pub(crate) fn poll<T: Transport, Res: Incoming>(
        &mut self,
        io: &mut T,
        mut timer: Pin<&mut Timer>,
        close: impl Fn(&mut T, &CallSpec) -> Option<Res>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        let mut event = None;
        if let Some(first) = &mut *self.first {
            if let Err(growth) = ready!(first.poll(io, timer.as_mut(), cx)) {
                event = Some(growth);
            } else if let Some(response) = close(io, &first.base.spec) {
                self.end_first();
                return Poll::Ready(Ok(response));
            }
        }
        let Some(call) = self.grow() else {
            return Poll::Pending;
        };
        let outcome = ready!(match event {
            Some(event) => call.poll_after(event, io, timer, cx),
            None => call.poll(io, timer, cx),
        });
        let response = close(io, &call.base.spec);
        Poll::Ready(call.respond(outcome, response))
    }

    fn grow(&mut self) -> Option<&mut Call> {
        if let Some(first) = self.first.take() {
            *self.full = Some(Call::grown(first));
        }
        self.full.as_deref_mut()
    }

    fn end_first(&mut self) {
        *self.first = None;
    }
}

impl Drop for LazyCall {
    fn drop(&mut self) {
        *self.full = None;
        // Taken first, so that it is dropped even if an observer panics.
        if let Some(mut first) = self.first.take() {
            first.base.dropped(first.attempt.as_mut_slice());
        }
    }
}
