//! Measures how many answers a server gives in a second, which shows how many attempts it can answer in time.

use std::mem;

use super::shedding::WEIGHT;
use crate::rt::Instant;
use crate::shared::Feedback;

/// The latest answers, and the seconds in which they came.
#[derive(Default)]
pub(super) struct Throughput {
    answers: f64,
    seconds: f64,
    /// The longest wait for one of them.
    longest: f64,
    /// Whether a later attempt was answered before any of them.
    pub(super) has_overtaken: bool,
    pub(super) last: Option<Instant>,
    /// Whether the measurement before was too low for the attempts in flight.
    pub(super) was_behind: bool,
}

impl Throughput {
    /// Counts an answer. A few times within its `timeout`, returns how many come in a second,
    /// and whether they came in order and without a pause.
    pub(super) fn add(&mut self, reply: &Feedback, timeout: f64) -> Option<(f64, bool)> {
        // The server may have been idle before this attempt.
        let last = self.last.replace(reply.ended);
        let waited = (last.filter(|it| *it > reply.started)).map(|it| reply.ended - it);
        let waited = waited.unwrap_or(reply.latency).as_secs_f64();
        (self.seconds, self.longest) = (self.seconds + waited, self.longest.max(waited));
        self.answers += 1.0;
        // A server that gives few answers in that time would be far behind before eight have come.
        let is_enough = self.seconds * self.answers.min(1.0 / WEIGHT) >= timeout;
        is_enough.then(|| {
            let seconds = mem::take(&mut self.seconds);
            let has_pause = mem::take(&mut self.longest) >= seconds / 2.0;
            let is_steady = !mem::take(&mut self.has_overtaken) && !has_pause;
            (mem::take(&mut self.answers) / seconds, is_steady)
        })
    }
}
