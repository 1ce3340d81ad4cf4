//! The request as the caller gave it, and the means to send it again.

use http::HeaderValue;

use super::snapshot::Snapshot;
use super::{Course, Target};
use crate::body::{Cursor, RetryBody, Spare};
use crate::classify::Gate;
use crate::extension::Attempt;
use crate::head::RequestHead;
use crate::message::Outgoing;

/// Every later attempt is built from this, so that the layers beneath sign and trace it afresh.
pub(crate) struct Original<B> {
    head: Snapshot,
    body: Option<Spare<B>>,
}

/// What a call keeps of its request.
pub(super) enum Kept<B> {
    Original(Original<B>),
    /// Of a request that is never sent again, only what its report and its events tell.
    Summary(Target, Option<HeaderValue>),
    Nothing,
}

impl<B> Original<B> {
    /// Keeps the original, unless that would mean recording a stream.
    pub(crate) fn of<Req: Outgoing<Body = B>>(mut request: Req) -> (Req, Self)
    where
        B: RetryBody,
    {
        let head = Snapshot::new(&request.head());
        let (body, source) = request.body();
        let mut body = source.spare(body);
        (
            request.map_body(|first| source.convert(first, Some(&mut body), None)),
            Self { head, body },
        )
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.body.as_ref().is_some_and(Spare::is_replayable)
    }

    pub(crate) fn request<Req: Outgoing<Body = B>>(
        &self,
        attempt: Option<Attempt>,
    ) -> Option<(Req, Option<Cursor>)> {
        let (body, cursor) = self.body.as_ref()?.body()?;
        Some((self.head.request(body, attempt)?, cursor))
    }
}

impl<B> Kept<B> {
    #[inline(always)]
    pub(super) fn new(head: &RequestHead<'_>, course: &Course) -> Self {
        if course.may_resend() {
            Self::Original(Original {
                head: Snapshot::new(head),
                body: None,
            })
        } else {
            let key = course.settings().gate.key(head.headers).cloned();
            Self::Summary(Target::new(head.method.clone(), head.uri), key)
        }
    }

    /// Where the means to get the body again belong, if they are wanted.
    #[inline]
    pub(super) fn spare(&mut self) -> Option<&mut Option<Spare<B>>> {
        match self {
            Self::Original(original) => Some(&mut original.body),
            _ => None,
        }
    }

    pub(super) fn is_replayable(&self) -> bool {
        matches!(self, Self::Original(original) if original.is_replayable())
    }

    /// The target and the key. Only a call that has something to tell pays to read them.
    pub(super) fn summary(&self, gate: &Gate) -> Option<(Target, Option<HeaderValue>)> {
        match self {
            Self::Original(original) => original.head.summary(gate),
            Self::Summary(target, key) => Some((target.clone(), key.clone())),
            Self::Nothing => None,
        }
    }
}
