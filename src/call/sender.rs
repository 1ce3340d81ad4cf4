//! Sends the attempts that do not go out at once.

use std::mem;
use std::task::{Context, Poll};

use tower::Service;

use super::Call;
use super::original::SavedRequest;
use crate::body::UploadHandle;
use crate::message::Outgoing;
use crate::types::{Attempt, RequestHead};

pub(super) struct Sender<S, Req, B> {
    pub(super) kept: SavedRequest<B>,
    service: Option<S>,
    /// A first attempt that waits out a shared pause.
    held: Option<Box<(Req, Option<UploadHandle>)>>,
}

impl<S: Service<Req> + Clone, Req: Outgoing<Body = B>, B> Sender<S, Req, B> {
    #[inline(always)]
    pub(super) fn new(head: &RequestHead<'_>, course: &Call) -> Self {
        Self {
            kept: SavedRequest::new(head, course),
            service: None,
            held: None,
        }
    }

    /// Clones the service that has just taken the first attempt, if another may follow.
    #[inline]
    pub(super) fn follow(&mut self, service: &S) {
        if matches!(self.kept, SavedRequest::Original(_)) {
            self.service = Some(service.clone());
        }
    }

    /// Keeps the first attempt for later. The caller's permit goes with the instance that holds it.
    #[cold]
    pub(super) fn hold(&mut self, service: &mut S, first: Req, cursor: Option<UploadHandle>) {
        *service = service.clone();
        (self.service, self.held) = (Some(service.clone()), Some(Box::new((first, cursor))));
    }

    pub(super) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |service| service.poll_ready(cx))
    }

    /// Gives up any permit, or place in the queue for one, that asking for readiness has taken.
    pub(super) fn leave_queue(&mut self) {
        self.service = self.service.clone();
    }

    /// Sends attempt `number`, once `begin` has seen it. `None` if it cannot be built.
    pub(super) fn send(
        &mut self,
        number: u32,
        begin: impl FnOnce(&mut Req) -> u32,
    ) -> Option<(S::Future, Option<UploadHandle>)> {
        let service = self.service.as_mut()?;
        let (mut request, cursor) = match (self.held.take(), &self.kept) {
            (Some(first), _) => *first,
            (None, SavedRequest::Original(original)) => {
                original.request((number > 1).then_some(Attempt(number)))?
            }
            (None, _) => return None,
        };
        begin(&mut request);
        Some((service.call(request), cursor))
    }

    pub(super) fn close(&mut self) -> SavedRequest<B> {
        (self.service, self.held) = (None, None);
        mem::replace(&mut self.kept, SavedRequest::Nothing)
    }
}
