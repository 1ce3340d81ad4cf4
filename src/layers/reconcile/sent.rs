//! The result of one send of a write, and whether it leaves a doubt.

use std::time::Duration;

use http::StatusCode;
use tower::BoxError;

use crate::call::Failure;
use crate::classify::grpc::code;
use crate::classify::{classify_error, forbids_retry, server_wait};
use crate::message::Incoming;
use crate::rt::{Instant, wall_clock};
use crate::shared::Pause;
use crate::types::{AttemptRecord, Error, FindReport, Outcome, Report};

/// The gRPC codes with which a server may end a call whose work was done, or is still running.
const DOUBTFUL_CODES: [u8; 7] = [
    code::CANCELLED,
    code::UNKNOWN,
    code::DEADLINE_EXCEEDED,
    code::INTERNAL,
    code::UNAVAILABLE,
    code::DATA_LOSS,
    code::UNAUTHENTICATED,
];

/// One call to the inner service that has ended.
pub(super) struct Sent<Res> {
    pub(super) result: Result<Res, Failure>,
    pub(super) report: Report,
    ended: Instant,
}

impl<Res: Incoming> Sent<Res> {
    pub(super) fn new(result: Result<Res, BoxError>, started: Instant) -> Self {
        let ended = Instant::now();
        let report = match &result {
            Ok(response) => response.extensions().get(),
            Err(error) => error.find_report(),
        };
        let report = report.cloned();
        Self {
            report: report.unwrap_or_else(|| single_attempt(&result, ended - started)),
            result: result.map_err(Failure::of_call),
            ended,
        }
    }

    /// The send that an earlier process may have made.
    pub(super) fn previously() -> Self {
        Self {
            result: Err(Failure::default()),
            report: Report {
                may_have_applied: true,
                ..Report::unstarted(Outcome::NotIdempotent)
            },
            ended: Instant::now(),
        }
    }

    /// A call that stops with this `outcome`, after it has waited and dropped its last result.
    pub(super) fn stopped(report: Report, outcome: Outcome) -> Self {
        Self {
            result: Err(match outcome {
                Outcome::DeadlineExceeded => Failure::timeout(),
                _ => Failure::default(),
            }),
            report: Report {
                outcome,
                retry_after: None,
                longest_wait: Duration::ZERO,
                ..report
            },
            ended: Instant::now(),
        }
    }

    /// Whether it has failed, and only a lookup can tell if this send was applied.
    pub(super) fn is_in_doubt(&self) -> bool {
        let report = &self.report;
        let is_answered = !report.had_earlier_doubt && report.history.last().is_some_and(is_answer);
        report.outcome != Outcome::Success && report.may_have_applied && !is_answered
    }

    /// A lookup has found the write, and the caller gets this `response`.
    pub(super) fn applied(&mut self, response: Res) {
        self.result = Ok(response);
        (self.report.outcome, self.report.is_reconciled) = (Outcome::Success, true);
    }

    /// A lookup has not found the write. That ends the doubt, unless it `may_still_commit`.
    pub(super) fn not_applied(&mut self, may_still_commit: bool) {
        let report = &mut self.report;
        (report.may_have_applied, report.had_earlier_doubt) = (false, false);
        (report.has_inherited_doubt, report.is_reconciled) = (may_still_commit, !may_still_commit);
        if report.outcome == Outcome::InDoubt && !may_still_commit {
            report.outcome = Outcome::PermanentFailure;
        }
    }

    /// No lookup has had an answer.
    pub(super) fn unknown(mut self) -> Self {
        let remark = "no lookup has found out what became of it (see `ReconcileLayer`)";
        self.report.is_reconciled = false;
        self.result = self.result.map_err(|it| it.with_remark(remark));
        self
    }

    /// Why the write must not be sent again, even if it was not applied.
    pub(super) fn obstacle(&self) -> Option<Outcome> {
        let is_forbidden = self.report.history.iter().any(|it| it.forbids_retry);
        match self.report.outcome {
            _ if is_forbidden => Some(Outcome::PermanentFailure),
            outcome @ (Outcome::ShuttingDown | Outcome::BudgetExhausted) => Some(outcome),
            _ => None,
        }
    }

    /// The wait before the next send, which may go to any endpoint.
    pub(super) fn server_wait(&self) -> Pause {
        let report = &self.report;
        Pause {
            since: self.ended,
            length: report
                .longest_wait
                .max(report.retry_after.unwrap_or_default()),
        }
    }

    /// Drops the result.
    pub(super) fn into_report(self) -> Report {
        self.report
    }

    /// The result for the caller, whose call has `started` then.
    pub(super) fn finish(mut self, started: Instant) -> Result<Res, Error> {
        let now = Instant::now();
        let wait = self.server_wait();
        if wait.holds(now) || self.report.retry_after.is_some() {
            self.report.retry_after = Some(wait.left(now));
        }
        self.report.elapsed = now - started;
        let was_looked_up =
            self.report.is_reconciled || self.report.has_inherited_doubt || self.is_in_doubt();
        match self.result {
            Ok(mut response) => {
                if was_looked_up {
                    response.extensions_mut().insert(self.report);
                }
                Ok(response)
            }
            Err(failure) => Err(failure.into_error(self.report)),
        }
    }
}

/// Whether the server has said what became of the request, as it does with a 402.
fn is_answer(attempt: &AttemptRecord) -> bool {
    match (attempt.error, attempt.status, attempt.grpc_code) {
        (None, Some(StatusCode::OK), Some(code)) => !DOUBTFUL_CODES.contains(&code),
        (None, Some(status), _) => {
            status.is_redirection()
                || (status.is_client_error() && status != StatusCode::REQUEST_TIMEOUT)
        }
        _ => false,
    }
}

/// The report of a result that has none: a success at the first attempt, or one from a bare client.
fn single_attempt(result: &Result<impl Incoming, BoxError>, elapsed: Duration) -> Report {
    let head = result.as_ref().ok().map(|it| (it.status(), it.headers()));
    let error = result.as_ref().err();
    let attempt = AttemptRecord {
        number: 1,
        status: head.map(|(status, _)| status),
        grpc_code: head.and_then(|(_, headers)| code::stated(headers).filter(|it| *it != code::OK)),
        error: error.map(|error| classify_error(&**error).kind),
        forbids_retry: head.is_some_and(|(_, headers)| forbids_retry(headers)),
        elapsed,
        ..AttemptRecord::default()
    };
    let is_success =
        attempt.grpc_code.is_none() && attempt.status.is_some_and(|it| it.as_u16() < 400);
    let wait = |(status, headers)| server_wait(status, headers, wall_clock());
    Report {
        attempts: 1,
        may_have_applied: true,
        retry_after: head.filter(|_| !is_success).and_then(wait),
        history: [attempt].into(),
        ..Report::unstarted(match is_success {
            true => Outcome::Success,
            false => Outcome::NotIdempotent,
        })
    }
}
