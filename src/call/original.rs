//! The request as the caller gave it, and the means to send it again.

use http::HeaderValue;

use super::Call;
use super::snapshot::SavedHead;
use crate::body::{RetryBody, SavedBody, UploadHandle};
use crate::classify::IdempotencyRules;
use crate::message::Outgoing;
use crate::types::{Attempt, RequestHead, RequestLabels};

/// Every later attempt is built from this, so that the layers beneath sign and trace it afresh.
pub(crate) struct Original<B> {
    head: SavedHead,
    body: Option<SavedBody<B>>,
}

/// What a call keeps of its request.
pub(super) enum SavedRequest<B> {
    Original(Original<B>),
    /// Of a request that is never sent again, only what its report and its events tell.
    Summary(RequestLabels, Option<HeaderValue>),
    Nothing,
}

impl<B> Original<B> {
    /// Keeps the original, unless that would mean recording a stream.
    pub(crate) fn of<Req: Outgoing<Body = B>>(mut request: Req) -> (Req, Self)
    where
        B: RetryBody,
    {
        let head = SavedHead::new(&request.head());
        let (body, source) = request.body();
        let mut body = source.saved(body);
        (
            request.map_body(|first| source.convert(first, Some(&mut body), None)),
            Self { head, body },
        )
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.body.as_ref().is_some_and(SavedBody::is_replayable)
    }

    pub(crate) fn request<Req: Outgoing<Body = B>>(
        &self,
        attempt: Option<Attempt>,
    ) -> Option<(Req, Option<UploadHandle>)> {
        let (body, cursor) = self.body.as_ref()?.body()?;
        Some((self.head.request(body, attempt)?, cursor))
    }
}

impl<B> SavedRequest<B> {
    #[inline(always)]
    pub(super) fn new(head: &RequestHead<'_>, course: &Call) -> Self {
        if course.may_resend() {
            Self::Original(Original {
                head: SavedHead::new(head),
                body: None,
            })
        } else {
            let key = course.settings().idempotency.key(head.headers).cloned();
            Self::Summary(RequestLabels::new(head.method.clone(), head.uri), key)
        }
    }

    /// Where the means to get the body again belong, if they are wanted.
    #[inline]
    pub(super) fn spare(&mut self) -> Option<&mut Option<SavedBody<B>>> {
        match self {
            Self::Original(original) => Some(&mut original.body),
            _ => None,
        }
    }

    pub(super) fn is_replayable(&self) -> bool {
        matches!(self, Self::Original(original) if original.is_replayable())
    }

    /// The target and the key. Only a call that has something to tell pays to read them.
    pub(super) fn summary(
        &self,
        idempotency: &IdempotencyRules,
    ) -> Option<(RequestLabels, Option<HeaderValue>)> {
        match self {
            Self::Original(original) => original.head.summary(idempotency),
            Self::Summary(target, key) => Some((target.clone(), key.clone())),
            Self::Nothing => None,
        }
    }
}
