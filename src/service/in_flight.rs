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

/// An attempt that has ended.
pub(super) struct Completed<Res> {
    pub(super) info: AttemptInfo,
    pub(super) result: Result<Res, Failure>,
}

impl<F, Res> InFlightSet<F, Res> {
    #[inline]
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

    #[inline]
    pub(super) fn infos(&self) -> impl Iterator<Item = &AttemptInfo> + Clone {
        let hedges = self.hedges.as_deref().map_or(&[][..], Vec::as_slice);
        let hedges = hedges.iter().filter_map(|attempt| attempt.info.as_ref());
        self.first.info.iter().chain(hedges)
    }

    /// Polls each attempt, and takes out the first that has ended.
    #[inline(always)]
    pub(super) fn poll_completed<E>(
        self: Pin<&mut Self>,
        call: &mut Call,
        cx: &mut Context<'_>,
    ) -> Option<Completed<Res>>
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        let this = self.project();
        match this.hedges {
            None => this.first.poll(call, cx),
            Some(hedges) => poll_all(this.first, hedges, call, cx),
        }
    }

    /// Stops the attempt of this `number`. The next poll returns it as timed out.
    #[cold]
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
    #[cold]
    pub(super) fn cancel_one(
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

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.infos().next().is_none()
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
    #[inline]
    fn new(attempt: Option<(F, AttemptInfo)>) -> Self {
        let (future, info) = attempt.unzip();
        Self {
            future,
            buffering: None,
            info,
        }
    }

    #[inline(always)]
    fn poll<E>(
        self: Pin<&mut Self>,
        call: &mut Call,
        cx: &mut Context<'_>,
    ) -> Option<Completed<Res>>
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        let mut this = self.project();
        if let Some(future) = this.future.as_mut().as_pin_mut() {
            let Poll::Ready(result) = call.poll_attempt(this.info.as_mut()?, || future.poll(cx))
            else {
                return None;
            };
            this.future.set(None);
            let result = match result {
                // Under `BufferResponseLayer`, the attempt lasts until the body has arrived.
                Ok(response) => match BufferFiller::of(response.extensions()) {
                    Some(buffer) => {
                        call.head_arrived(this.info.as_ref()?, &response, Instant::now());
                        *this.buffering = Some(Box::new((response, buffer)));
                        return Self::poll_buffer(this.buffering, this.info, cx);
                    }
                    None => Ok(response),
                },
                Err(error) => Err(Failure::new(error)),
            };
            return Some(Completed {
                info: this.info.take()?,
                result,
            });
        }
        Self::poll_buffer(this.buffering, this.info, cx)
    }

    /// Polls an attempt whose future is gone. With no response to buffer, it has timed out.
    #[cold]
    fn poll_buffer(
        buffering: &mut Option<Box<(Res, BufferFiller)>>,
        info: &mut Option<AttemptInfo>,
        cx: &mut Context<'_>,
    ) -> Option<Completed<Res>> {
        if buffering
            .as_ref()
            .is_some_and(|buffering| buffering.1.poll_fill(cx).is_pending())
        {
            return None;
        }
        let info = info.take()?;
        let result = buffering
            .take()
            .map(|buffering| buffering.0)
            .ok_or_else(Failure::timeout);
        Some(Completed { info, result })
    }
}

#[cold]
fn poll_all<F, Res, E>(
    first: Pin<&mut InFlight<F, Res>>,
    hedges: &mut Hedges<F, Res>,
    call: &mut Call,
    cx: &mut Context<'_>,
) -> Option<Completed<Res>>
where
    F: Future<Output = Result<Res, E>>,
    Res: Incoming,
    E: Into<BoxError>,
{
    let mut all = iter::once(first).chain(hedges.iter_mut().map(Pin::as_mut));
    let completed = all.find_map(|attempt| attempt.poll(call, cx));
    hedges.retain(|attempt| attempt.info.is_some());
    completed
}
