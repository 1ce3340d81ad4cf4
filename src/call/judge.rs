//! From how an attempt ended to a [`Classification`].

use std::time::{Duration, SystemTime};

use http::StatusCode;
use tower::BoxError;

use super::flight::{AttemptEnd, AttemptInfo};
use super::journal::Recorder;
use super::original::SavedRequest;
use super::{Call, Classification, Failure};
use crate::body::{BufferFiller, Filled, UploadStatus};
use crate::classify::{
    Evidence, Safety, Wait, classify_conflict, classify_error, classify_response, classify_with,
    server_wait,
};
use crate::message::Incoming;
use crate::time::Instant;
use crate::types::{
    AttemptRecord, AttemptResult, Class, ErrorClass, ErrorKind, Outcome, Report, timed_out,
};

/// Whether the built-in rules call this a success, with no body to wait for.
#[inline]
pub(super) fn is_plain_success(response: &impl Incoming) -> bool {
    classify_response(response.status(), response.headers()) == Class::Success
        && BufferFiller::of(response.extensions()).is_none()
}

pub(super) fn judge<B, Res: Incoming>(
    course: &mut Call,
    kept: &SavedRequest<B>,
    ticket: &AttemptInfo,
    upload: UploadStatus,
    ending: AttemptEnd<Res>,
    is_last: bool,
    now: Instant,
) -> (Classification, Result<Res, Failure>) {
    // The verdict on an error or a 409 depends on what the journal knows.
    if !matches!(&ending, AttemptEnd::Response(response, _) if response.status() != StatusCode::CONFLICT)
    {
        course.introduce(kept);
    }
    let record = AttemptRecord {
        number: ticket.number,
        elapsed: now - ticket.started,
        ..AttemptRecord::default()
    };
    let journal = course.journal.as_deref();
    let foreign_scheme = journal.is_some_and(|journal| journal.target.is_foreign());
    let evidence = Evidence {
        body_polled: upload.polled,
        foreign_scheme,
    };
    let (response, filler) = match (upload.failure, ending) {
        (None, AttemptEnd::Response(response, filler)) => (response, filler),
        (None, AttemptEnd::TimedOut) => return failed(course.judge_timeout(record, now)),
        (None, AttemptEnd::Error(error)) => {
            let class = classify_with(&*error, evidence);
            return failed(course.judge_error(record, error, class, now));
        }
        (Some(error), _) => {
            let class = ErrorClass::permanent(ErrorKind::RequestBody);
            return failed(course.judge_error(record, error, class, now));
        }
    };

    let may_conflict = response.status() == StatusCode::CONFLICT
        && journal.is_some_and(|Recorder { report, .. }| {
            report.key.is_some() && (report.may_have_applied || !is_last)
        });
    match filler {
        None => (
            course.judge_response(record, &response, None, may_conflict, now),
            Ok(response),
        ),
        Some(filler) => judge_buffered(course, record, response, &filler, may_conflict, now),
    }
}

fn judge_buffered<Res: Incoming>(
    course: &Call,
    mut record: AttemptRecord,
    response: Res,
    filler: &BufferFiller,
    may_conflict: bool,
    now: Instant,
) -> (Classification, Result<Res, Failure>) {
    let judge = |body| course.judge_response(record.clone(), &response, body, may_conflict, now);
    let partial_body = match filler.filled() {
        Filled::Whole(body) => return (judge(Some(&body)), Ok(response)),
        Filled::AboveLimit => return (judge(None), Ok(response)),
        Filled::Broken(partial_body) => partial_body,
    };
    if response.status().as_u16() >= 400 {
        let verdict = judge(None);
        if verdict.class != Class::Success {
            return (verdict, Ok(response));
        }
    }
    record.status = Some(response.status());
    let (mut verdict, mut fault) = course.judge_broken_body(record, filler.take_error(), now);
    if verdict.record.error == Some(ErrorKind::Timeout) && course.is_late(now) {
        verdict.ends = Some(Outcome::DeadlineExceeded);
    }
    fault.partial_body = Some(partial_body);
    (verdict, Err(fault))
}

fn failed<Res>(
    (verdict, fault): (Classification, Failure),
) -> (Classification, Result<Res, Failure>) {
    (verdict, Err(fault))
}

impl Call {
    pub(crate) fn judge_response(
        &self,
        record: AttemptRecord,
        response: &impl Incoming,
        body: Option<&[u8]>,
        may_conflict: bool,
        now: Instant,
    ) -> Classification {
        let (status, headers) = (response.status(), response.headers());
        let result = AttemptResult {
            number: record.number,
            head: Some((status, headers)),
            body,
            error: None,
        };
        let mut verdict = Classification::new(
            Class::Success,
            AttemptRecord {
                status: Some(status),
                ..record
            },
        );
        match &self.grpc {
            Some(grpc) => {
                grpc.judge_response(&mut verdict, status, headers, || self.named_wait(&result))
            }
            None if may_conflict => verdict.class = classify_conflict(headers),
            None => verdict.class = classify_response(status, headers),
        }
        verdict.class = self.users_class(&result).unwrap_or(verdict.class);
        if verdict.class != Class::Success && verdict.wait.is_none() {
            verdict.wait = self.named_wait(&result).map(Wait::AtLeast);
        }
        self.complete(verdict, response.extensions().get(), now)
    }

    pub(crate) fn judge_error(
        &self,
        record: AttemptRecord,
        error: BoxError,
        class: ErrorClass,
        now: Instant,
    ) -> (Classification, Failure) {
        let result = AttemptResult {
            number: record.number,
            head: None,
            body: None,
            error: Some((class.kind, &*error)),
        };
        let record = AttemptRecord {
            error: Some(class.kind),
            ..record
        };
        let mut verdict = Classification::new(Class::failure(class.transient), record);
        verdict.unsent = class.unsent && self.trusts_proof();
        if let Some(grpc) = &self.grpc {
            grpc.judge_error(&mut verdict, class);
        }
        if let Some(class) = self.users_class(&result) {
            verdict.class = Class::failure(class == Class::Transient);
        }
        // The report on a failed request body is that of some other call, such as a download.
        let beneath = Report::of(&*error).filter(|_| class.kind != ErrorKind::RequestBody);
        (
            self.complete(verdict, beneath, now),
            Failure::new(class.kind, error),
        )
    }

    /// The verdict on an attempt that our own timer has cut.
    pub(crate) fn judge_timeout(
        &self,
        record: AttemptRecord,
        now: Instant,
    ) -> (Classification, Failure) {
        let (mut verdict, fault) = self.judge_error(record, timed_out(), ErrorClass::EXPIRED, now);
        verdict.ends = self.is_late(now).then_some(Outcome::DeadlineExceeded);
        (verdict, fault)
    }

    /// The server has answered, so nothing was unsent, and what broke is most likely the network.
    pub(crate) fn judge_broken_body(
        &self,
        record: AttemptRecord,
        error: BoxError,
        now: Instant,
    ) -> (Classification, Failure) {
        let class = match classify_error(&*error) {
            class if class.transient => class.unsent_if(false),
            _ => ErrorClass::transient(ErrorKind::ConnectionLost),
        };
        self.judge_error(record, error, class, now)
    }

    /// Adds what the clock and a retry layer `beneath` have to say.
    pub(super) fn complete(
        &self,
        mut verdict: Classification,
        beneath: Option<&Report>,
        now: Instant,
    ) -> Classification {
        verdict.permitted &= self.safety != Safety::Forbidden;
        if let Some(report) = beneath {
            if report.outcome != Outcome::Success && verdict.class != Class::Success {
                verdict.class = Class::failure(report.outcome != Outcome::PermanentFailure);
                verdict.ends = Some(report.outcome);
                verdict.unsent = !report.may_have_applied && self.trusts_proof();
                verdict.wait = report.retry_after.map(Wait::AtLeast);
            }
            verdict.beneath = Some(Box::new(report.clone()));
        }
        if verdict.record.grpc_code.is_some() && self.is_late(now) {
            crate::grpc::blame_deadline(&mut verdict);
        }
        verdict
    }

    fn users_class(&self, result: &AttemptResult<'_>) -> Option<Class> {
        self.settings().classifier.as_ref()?(result)
    }

    fn named_wait(&self, result: &AttemptResult<'_>) -> Option<Duration> {
        let (status, headers) = result.head?;
        let users = self
            .settings()
            .wait_parsers
            .iter()
            .find_map(|parse| parse(result));
        users.or_else(|| server_wait(status, headers, SystemTime::now()))
    }
}
