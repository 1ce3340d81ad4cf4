//! The attempts that are running: one as a rule, more when hedged.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::BoxError;

use super::Call;
use crate::body::{BufferFiller, UploadHandle};
use crate::message::Incoming;
use crate::time::Instant;
use crate::types::timed_out;

pin_project! {
    pub(super) struct InFlightSet<F, Res> {
        // Inline, so that only a hedge costs an allocation.
        #[pin]
        first: Option<InFlight<F, Res>>,
        hedges: Vec<Pin<Box<InFlight<F, Res>>>>,
    }
}

pin_project! {
    pub(super) struct InFlight<F, Res> {
        #[pin]
        future: Option<F>,
        // The response, once its head has arrived and while its body is buffered.
        filling: Option<Box<(Res, BufferFiller)>>,
        ticket: AttemptInfo,
    }
}

pub(crate) struct AttemptInfo {
    pub(super) number: u32,
    pub(super) started: Instant,
    pub(super) cursor: Option<UploadHandle>,
}

pub(super) struct Completed<Res> {
    pub(super) ticket: AttemptInfo,
    pub(super) ending: AttemptEnd<Res>,
}

pub(super) enum AttemptEnd<Res> {
    Response(Res, Option<BufferFiller>),
    Error(BoxError),
    TimedOut,
}

impl AttemptInfo {
    #[inline]
    pub(super) fn moved(&self) -> Option<Instant> {
        self.cursor.as_ref()?.moved()
    }

    #[inline]
    pub(super) fn is_evicted(&self) -> bool {
        self.cursor.as_ref().is_some_and(UploadHandle::is_evicted)
    }
}

impl<F, Res> InFlightSet<F, Res> {
    #[inline]
    pub(super) fn new(first: Option<InFlight<F, Res>>) -> Self {
        Self {
            first,
            hedges: Vec::new(),
        }
    }

    pub(super) fn add(self: Pin<&mut Self>, flight: InFlight<F, Res>) {
        let mut this = self.project();
        if this.first.is_none() {
            this.first.set(Some(flight));
        } else {
            this.hedges.push(Box::pin(flight));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none() && self.hedges.is_empty()
    }

    pub(super) fn tickets(&self) -> impl Iterator<Item = &AttemptInfo> {
        let hedges = self.hedges.iter().map(|flight| &**flight);
        self.first.iter().chain(hedges).map(|flight| &flight.ticket)
    }

    /// When an upload last made progress.
    pub(super) fn moved(&self) -> Option<Instant> {
        self.tickets().filter_map(AttemptInfo::moved).max()
    }

    /// The first attempt's future, unless a stream of its has to be watched.
    #[inline]
    pub(super) fn unwatched(self: Pin<&mut Self>) -> Option<Pin<&mut F>> {
        let first = self.project().first.as_pin_mut()?.project();
        first
            .future
            .as_pin_mut()
            .filter(|_| first.ticket.cursor.is_none())
    }

    /// Takes the `result` of [that future](Self::unwatched), as if it had been polled here.
    #[cold]
    pub(super) fn land_first(
        self: Pin<&mut Self>,
        result: Result<Res, impl Into<BoxError>>,
        cx: &mut Context<'_>,
    ) -> Option<Completed<Res>>
    where
        Res: Incoming,
    {
        let mut result = Some(result);
        self.take(|flight| flight.arrive(result.take()?, cx))
    }

    #[inline]
    pub(super) fn clear(self: Pin<&mut Self>) {
        self.project().first.set(None);
    }

    /// Takes out a flight that has ended, if there is one.
    #[inline(never)]
    pub(super) fn poll_landing<E>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Option<Completed<Res>>
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        self.take(|flight| flight.poll(cx))
    }

    /// Takes out a flight whose time is up.
    pub(super) fn cut(
        self: Pin<&mut Self>,
        is_due: impl Fn(&AttemptInfo) -> bool,
    ) -> Option<Completed<Res>> {
        self.take(|flight| is_due(&flight.ticket).then(|| flight.cut()))
    }

    #[inline]
    pub(super) fn cancel(
        mut self: Pin<&mut Self>,
        which: impl Fn(&AttemptInfo) -> bool,
        course: &mut Call,
        now: Instant,
    ) {
        while !self.is_empty()
            && let Some(Completed { ticket, .. }) = self.as_mut().cut(&which)
        {
            course.cancel(ticket.number, now - ticket.started);
        }
    }

    #[inline]
    fn take(
        self: Pin<&mut Self>,
        mut end: impl FnMut(Pin<&mut InFlight<F, Res>>) -> Option<AttemptEnd<Res>>,
    ) -> Option<Completed<Res>> {
        let mut this = self.project();
        let mut land = |mut flight: Pin<&mut InFlight<F, Res>>| {
            let ending = end(flight.as_mut())?;
            let ticket = flight.project().ticket;
            Some(Completed {
                ticket: AttemptInfo {
                    cursor: ticket.cursor.take(),
                    ..*ticket
                },
                ending,
            })
        };
        if let Some(landing) = this.first.as_mut().as_pin_mut().and_then(&mut land) {
            this.first.set(None);
            return Some(landing);
        }
        let mut hedges = this.hedges.iter_mut().enumerate();
        let (index, landing) =
            hedges.find_map(|(index, flight)| Some((index, land(flight.as_mut())?)))?;
        this.hedges.remove(index);
        Some(landing)
    }
}

impl<F, Res> InFlight<F, Res> {
    pub(super) fn new(future: F, ticket: AttemptInfo) -> Self {
        Self {
            future: Some(future),
            filling: None,
            ticket,
        }
    }

    fn poll<E>(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Option<AttemptEnd<Res>>
    where
        F: Future<Output = Result<Res, E>>,
        Res: Incoming,
        E: Into<BoxError>,
    {
        match self
            .as_mut()
            .project()
            .future
            .as_pin_mut()
            .map(|future| future.poll(cx))
        {
            Some(Poll::Pending) => None,
            Some(Poll::Ready(result)) => self.arrive(result, cx),
            None => self.fill(cx),
        }
    }

    fn arrive(
        mut self: Pin<&mut Self>,
        result: Result<Res, impl Into<BoxError>>,
        cx: &mut Context<'_>,
    ) -> Option<AttemptEnd<Res>>
    where
        Res: Incoming,
    {
        let response = match result {
            Ok(response) => response,
            Err(error) => return Some(AttemptEnd::Error(error.into())),
        };
        let Some(filler) = BufferFiller::of(response.extensions()) else {
            return Some(AttemptEnd::Response(response, None));
        };
        let mut this = self.as_mut().project();
        this.future.set(None);
        *this.filling = Some(Box::new((response, filler)));
        self.fill(cx)
    }

    fn fill(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Option<AttemptEnd<Res>> {
        let filled = self
            .project()
            .filling
            .take_if(|filling| filling.1.poll_fill(cx).is_ready());
        filled.map(|filled| AttemptEnd::Response(filled.0, Some(filled.1)))
    }

    fn cut(self: Pin<&mut Self>) -> AttemptEnd<Res> {
        self.project()
            .filling
            .take()
            .map_or(AttemptEnd::TimedOut, |filling| {
                let (response, filler) = *filling;
                filler.cut(timed_out());
                AttemptEnd::Response(response, Some(filler))
            })
    }
}
