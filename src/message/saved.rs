//! What a call keeps of its request's head.

use http::HeaderValue;

use super::Outgoing;
use super::head::HeadBytes;
use crate::classify::IdempotencyRules;
use crate::types::{Attempt, RequestHead, RequestLabels};

/// What a call keeps of its request's head.
pub(crate) enum SavedHead {
    /// Every later attempt is built from this, so that inner layers sign and trace it afresh.
    Whole(HeadBytes),
    /// The labels and the idempotency key of a request that is never sent again. Such a
    /// request rarely has a key, so that is boxed to keep the future small.
    Labels(RequestLabels, Option<Box<HeaderValue>>),
}

impl SavedHead {
    /// Stands in for the head of an operation that is not HTTP.
    pub(crate) const NONE: Self = Self::Labels(RequestLabels::NONE, None);

    #[inline(always)]
    pub(crate) fn new(head: &RequestHead<'_>, may_resend: bool, rules: &IdempotencyRules) -> Self {
        if may_resend {
            Self::Whole(HeadBytes::new(head))
        } else {
            let labels = RequestLabels::new(head.method.clone(), head.uri);
            Self::Labels(labels, rules.key(head.headers).cloned().map(Box::new))
        }
    }

    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        matches!(self, Self::Whole(_))
    }

    /// Builds the request again, with `body`.
    pub(crate) fn request<Req: Outgoing>(
        &self,
        body: Req::Body,
        attempt: Option<Attempt>,
    ) -> Option<Req> {
        match self {
            Self::Whole(head) => head.request(body, attempt),
            Self::Labels(..) => None,
        }
    }

    pub(crate) fn labels(&self) -> RequestLabels {
        match self {
            Self::Whole(head) => head.labels().unwrap_or(RequestLabels::NONE),
            Self::Labels(labels, _) => labels.clone(),
        }
    }

    pub(crate) fn idempotency_key(&self, rules: &IdempotencyRules) -> Option<HeaderValue> {
        match self {
            Self::Whole(head) => rules.key(&head.headers_named(&rules.key_headers)?).cloned(),
            Self::Labels(_, key) => key.as_deref().cloned(),
        }
    }
}
