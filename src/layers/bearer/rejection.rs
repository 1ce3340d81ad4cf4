//! What may follow a 401, or gRPC's UNAUTHENTICATED.

use std::time::Duration;

use http::StatusCode;

use crate::call::AttemptLink;
use crate::classify::grpc::retry_info;
use crate::classify::{Wait, server_wait};
use crate::message::Incoming;
use crate::policy::Rules;
use crate::rt::{Instant, after, wall_clock};
use crate::types::{Idempotency, Report};

pub(super) struct Rejection {
    /// Whether this send, or an earlier attempt of a retry layer inside, may have been applied.
    pub(super) is_in_doubt: bool,
    /// `None` if the layer must not send the request again.
    pub(super) wait_before_resend: Option<Duration>,
}

impl Rejection {
    /// `rules` are those of the default policy. A retry layer around this one, or inside it, knows better.
    pub(super) fn of(response: &impl Incoming, link: &AttemptLink, rules: &Rules) -> Self {
        let (status, headers) = (response.status(), response.headers());
        let report = response.extensions().get::<Report>();
        let idempotency = match (report, link) {
            (Some(report), _) => report.idempotency,
            (None, AttemptLink::Of(_)) => link.idempotency(),
            (None, _) => rules.idempotency_of_request(),
        };
        // A gRPC handler may pass on the UNAUTHENTICATED of some other service, after its own work.
        let had_no_effect =
            status == StatusCode::UNAUTHORIZED && idempotency != Some(Idempotency::NotIdempotent);
        let is_safe = had_no_effect || idempotency == Some(Idempotency::Idempotent);

        let wait = match retry_info::wait(headers) {
            Some(Wait::Never) => Duration::MAX,
            Some(Wait::AtLeast(wait) | Wait::Exactly(wait)) => wait,
            None => server_wait(status, headers, wall_clock()).unwrap_or_default(),
        };
        let wait = wait.max(report.and_then(Report::retry_after).unwrap_or_default());
        let can_wait = match link {
            // The retry layer does the waiting, within its own limits.
            AttemptLink::Of(_) => false,
            AttemptLink::Alone | AttemptLink::SideCall => {
                let is_in_time = |deadline| after(Instant::now(), wait) < deadline;
                wait <= rules.schedule().max_retry_after && rules.deadline().is_none_or(is_in_time)
            }
        };
        Self {
            is_in_doubt: !had_no_effect
                || report.is_some_and(|it| it.had_earlier_doubt || it.has_inherited_doubt),
            wait_before_resend: (is_safe && (wait.is_zero() || can_wait)).then_some(wait),
        }
    }
}
