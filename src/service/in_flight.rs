//! The attempts that are running: one as a rule, more when hedged.

use std::iter;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::BoxError;

use crate::body::BufferFiller;
use crate::engine::{AttemptInfo, Call, Failure};
use crate::message::Incoming;
use crate::time::Instant;
use crate::types::timed_out;

pin_project! {
    /// The running attempts of one call.
    pub(super) struct InFlightSet<F, Res> {
        // Inline, so that only a hedge costs an allocation.
        #[pin]
        first: InFlight<F, Res>,
        // Boxed only to keep the future small.
        hedges: Option<Box<Hedges<F, Res>>>,
    }
}

pin_project! {
    /// One running attempt. It has ended once `info` is taken.
    struct InFlight<F, Res> {
        // Absent once the response head has arrived or time is up.
        #[pin]
        future: Option<F>,
        // The response, while its body is buffered.
        buffering: Option<Box<(Res, BufferFiller)>>,
        info: Option<AttemptInfo>,
    }
}

type Hedges<F, Res> = Vec<Pin<Box<InFlight<F, Res>>>>;

impl<F, Res> InFlightSet<F, Res> {
    pub(super) fn new(first: Option<(F, AttemptInfo)>) -> Self {
        Self {
            first: InFlight::new(first),
            hedges: None,
        }
    }

    pub(super) fn add(self: Pin<&mut Self>, future: F, info: AttemptInfo) {
        let (mut this, attempt) = (self.project(), InFlight::new(Some((future, info))));
        if this.first.info.is_none() {
            this.first.set(attempt);
        } else {
            this.hedges.get_or_insert_default().push(Box::pin(attempt));
        }
    }

    pub(super) fn infos(&self) -> impl Iterator<Item = &AttemptInfo> + Clone {
        let hedges = self.hedges.as_deref().map_or(&[][..], Vec::as_slice);
        let hedges = hedges.iter().filter_map(|attempt| attempt.info.as_ref());
        self.first.info.iter().chain(hedges)
    }

    /// Polls each attempt, and takes out the first that has ended. Its `result` is written in place,
    /// since a response is large.
    pub(super) fn poll_completed<E>(
        self: Pin<&mut Self>,
        call: &mut Call,
        result: &mut Option<Result<Res, Failure>>,
        cx: &mut Context<'_>,
    ) -> Option<AttemptInfo>
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        let mut this = self.project();
        if this.first.as_mut().poll(call, result, cx) {
            return this.first.project().info.take();
        }
        poll_hedges(this.hedges.as_mut()?, call, result, cx)
    }

    /// Stops the attempt of this `number`. The next poll returns it as timed out.
    pub(super) fn time_out(self: Pin<&mut Self>, number: u32) {
        for attempt in self.each() {
            let mut attempt = attempt.project();
            if attempt
                .info
                .as_ref()
                .is_some_and(|info| info.number == number)
            {
                attempt.future.set(None);
                if let Some(buffering) = attempt.buffering {
                    buffering.1.cut(timed_out());
                }
            }
        }
    }

    /// Drops one attempt for which `matches` is true, and returns its info.
    pub(super) fn cancel_one(
        self: Pin<&mut Self>,
        matches: impl Fn(&AttemptInfo) -> bool,
    ) -> Option<AttemptInfo> {
        let is_empty = self.first.info.is_none() && self.hedges.is_none();
        (!is_empty).then(|| self.cancel_first_of(matches))?
    }

    fn cancel_first_of(
        self: Pin<&mut Self>,
        matches: impl Fn(&AttemptInfo) -> bool,
    ) -> Option<AttemptInfo> {
        self.each().find_map(|mut attempt| {
            let info = attempt
                .as_mut()
                .project()
                .info
                .take_if(|info| matches(info))?;
            attempt.set(InFlight::new(None));
            Some(info)
        })
    }

    fn each(self: Pin<&mut Self>) -> impl Iterator<Item = Pin<&mut InFlight<F, Res>>> {
        let this = self.project();
        iter::once(this.first).chain(
            this.hedges
                .iter_mut()
                .flat_map(|hedges| hedges.iter_mut())
                .map(Pin::as_mut),
        )
    }
}

impl<F, Res> InFlight<F, Res> {
    fn new(attempt: Option<(F, AttemptInfo)>) -> Self {
        let (future, info) = attempt.unzip();
        Self {
            future,
            buffering: None,
            info,
        }
    }

    /// Returns whether the attempt has ended, and then fills in its `result`.
    fn poll<E>(
        self: Pin<&mut Self>,
        call: &mut Call,
        result: &mut Option<Result<Res, Failure>>,
        cx: &mut Context<'_>,
    ) -> bool
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        let mut this = self.project();
        let Some(info) = this.info else {
            return false;
        };
        if let Some(future) = this.future.as_mut().as_pin_mut() {
            call.poll_attempt(info, || {
                if let Poll::Ready(ready) = future.poll(cx) {
                    *result = Some(ready.map_err(Failure::new));
                }
            });
            let Some(ready) = result else {
                return false;
            };
            this.future.set(None);
            match ready
                .as_ref()
                .ok()
                .and_then(|response| call.classifier(info).buffer(response))
            {
                Some(buffer) => *this.buffering = start_buffering(result, buffer, info, call),
                None => return true,
            }
        }
        poll_buffer(this.buffering, result, cx)
    }
}

/// Takes the response out of `result`, until its body has arrived.
fn start_buffering<Res: Incoming>(
    result: &mut Option<Result<Res, Failure>>,
    buffer: BufferFiller,
    info: &AttemptInfo,
    call: &mut Call,
) -> Option<Box<(Res, BufferFiller)>> {
    let response = result.take()?.ok()?;
    call.head_arrived(info, &response, Instant::now());
    Some(Box::new((response, buffer)))
}

/// Polls an attempt whose future is gone. Under `BufferResponseLayer`, it lasts until the body has
/// arrived. With no response to buffer, it has timed out.
fn poll_buffer<Res>(
    buffering: &mut Option<Box<(Res, BufferFiller)>>,
    result: &mut Option<Result<Res, Failure>>,
    cx: &mut Context<'_>,
) -> bool {
    if buffering
        .as_ref()
        .is_some_and(|buffering| buffering.1.poll_fill(cx).is_pending())
    {
        return false;
    }
    *result = Some(
        buffering
            .take()
            .map(|buffering| buffering.0)
            .ok_or_else(Failure::timeout),
    );
    true
}

fn poll_hedges<F, Res, E>(
    hedges: &mut Hedges<F, Res>,
    call: &mut Call,
    result: &mut Option<Result<Res, Failure>>,
    cx: &mut Context<'_>,
) -> Option<AttemptInfo>
where
    F: Future<Output = Result<Res, E>>,
    Res: Incoming,
    E: Into<BoxError>,
{
    hedges.retain(|attempt| attempt.info.is_some());
    let ended = hedges
        .iter_mut()
        .position(|attempt| attempt.as_mut().poll(call, result, cx))?;
    hedges.remove(ended).as_mut().project().info.take()
}
