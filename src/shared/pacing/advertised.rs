//! What the server says remains of its quotas. It lets calls wait before any of them is refused.
//!
//! Answers arrive out of order. Of two counts whose attempts ran at the same time, the lower is
//! taken as the newer. A higher count is believed only if its attempt started after the lower one
//! had arrived.
//!
//! - A small batch under a large quota runs at full speed. At most a quarter of what remains is in flight,
//!   since other clients may share the quota. If an answer takes a larger share of the quota's window, that
//!   share may be in flight. A call that is close to its deadline may use all that remains.
//!   If it takes more than the window, counts only say when it is spent, and refusals set the rate.
//! - A spent quota holds calls until its reset, or for 1 s if it has none. Then one call is sent as a
//!   probe, and more while none is answered. If it has no reset and two such probes succeed, it is no longer believed.
//! - If a bucket has been seen to refill gradually, calls go at that rate. They do not wait until it is
//!   full.
//! - For a quota of tokens, the cost of a call is learnt from how the count falls, unless you give it.
//!
//! In a fleet, a quota of requests is spent when it has less than one left for each member. If it never has that
//! many, each member waits for its [`Share`].

use std::time::Duration;

use super::cost::{Cost, Reading};
use super::fleet::Share;
use super::started::Started;
use crate::classify::{Count, MAX_QUOTAS};
use crate::rt::{Instant, after};
use crate::shared::precedence::Load;
use crate::shared::{Cause, Feedback, GivenCost, Key, Pause};

/// Other clients may share a quota, so only this share of what remains is in flight.
const SHARE_IN_FLIGHT: f64 = 0.25;

/// A count without a reset holds this long. It is also the longest time between attempts that ask for a
/// new count, while older ones are still unanswered.
const PROBE_AFTER: Duration = Duration::from_secs(1);

/// A quota that is said to be spent no longer holds calls after this many disproofs. One may be its refill.
const DISPROOFS: u8 = 2;

/// Resets in whole seconds may differ by this much, and still be the end of the same window.
const ROUNDING: Duration = Duration::from_secs(2);

/// Each count may lower the refill to this share.
const REFILL_KEPT: f64 = 0.99;

/// One call may cost this many times the mean.
const COST_SPREAD: f64 = 4.0;

#[derive(Default)]
pub(super) struct AdvertisedQuota {
    pub(super) share: Share,
    quotas: Vec<Quota>,
    /// The attempts in flight whose cost is given.
    given: Load,
}

struct Quota {
    name: Key,
    is_of_tokens: bool,
    /// Those of the fleet at its last count.
    members: f64,
    remaining: f64,
    /// When that was counted, and how many units the whole quota has.
    counted: Instant,
    size: f64,
    /// Until when `remaining` holds.
    until: Instant,
    /// How many attempts have started since then.
    probes: usize,
    /// If it is spent, the wait that the server has stated. `max_wait` may end the count sooner.
    stated: Option<Pause>,
    spent_since: Option<Instant>,
    /// How many attempts in a row were accepted after it had said that nothing remains, and named no reset.
    disproofs: u8,
    /// The first attempt that started after the count had arrived.
    first_newer: u64,
    /// The first attempt that the count does not include. Earlier ones need no room, however long they run.
    first_uncounted: u64,
    /// The attempt that last showed a higher count. Those before it are out of date.
    first_current: u64,
    /// The shortest reset since then. Only that of a bucket grows as its count falls.
    shortest_reset: Option<Duration>,
    /// The units a second that come back, once it has shown that it is a bucket.
    refill: Option<f64>,
    /// What comes back while an attempt runs.
    refill_in_flight: f64,
    /// Its longest reset, unless it may be a bucket, whose reset is short while it is nearly full.
    window: Option<Duration>,
    /// The latest attempt that was accepted, and how many such windows it has taken.
    last_accepted: u64,
    windows_in_flight: f64,
    /// An attempt that has run this long would have brought a count, unless it is slow or hangs.
    patience: Duration,
    cost: Cost,
}

impl AdvertisedQuota {
    pub(super) fn start(&mut self, cost: GivenCost, now: Instant) {
        for quota in self.quotas.iter_mut().filter(|it| it.until <= now) {
            quota.probes += 1;
        }
        if cost.is_some() {
            self.given = self.given + Load::of(cost);
        }
    }

    pub(super) fn end(&mut self, cost: GivenCost) {
        if cost.is_some() {
            self.given = self.given - Load::of(cost);
        }
    }

    /// `None` if an attempt of this `cost` may start at once.
    pub(super) fn next_turn(
        &self,
        is_urgent: bool,
        cost: GivenCost,
        in_flight: usize,
        started: u64,
        last_start: Instant,
    ) -> Option<Instant> {
        let turns = self
            .quotas
            .iter()
            .filter(|quota| quota.disproofs < DISPROOFS)
            .filter_map(|quota| {
                let uncounted = in_flight.min((started - quota.first_uncounted) as usize);
                let running = uncounted as f64 * quota.mean_cost(in_flight, self.given);
                let covered = quota.covers_from(cost);
                match uncounted == 0 || quota.has_room(running, cost, is_urgent) {
                    true => covered,
                    false => covered.max(Some(quota.next_probe(is_urgent, in_flight, last_start))),
                }
            });
        turns.max()
    }

    pub(super) fn least_wait(&self, now: Instant) -> Duration {
        let held = self.quotas.iter().filter(|quota| now < quota.until);
        let waits = held.filter_map(|quota| Some(quota.stated?.left(now)));
        waits.max().unwrap_or_default()
    }

    /// Whether a quota is spent for long enough to be worth telling. A bucket often is for a moment.
    pub(super) fn is_spent(&self, now: Instant) -> bool {
        let is_long = |quota: &Quota| quota.stated.is_some_and(|wait| wait.length >= PROBE_AFTER);
        self.quotas
            .iter()
            .any(|quota| now < quota.until && is_long(quota))
    }

    /// The attempts that the tightest quota has room for.
    pub(super) fn remaining(&self) -> Option<u64> {
        let calls = self.quotas.iter().map(|it| it.remaining / it.least_cost());
        calls.map(|calls| calls as u64).min()
    }

    /// Counts an attempt that has brought no count. That is a guess, so it leaves room for one more.
    pub(super) fn spend(&mut self) {
        for quota in self.quotas.iter_mut().filter(|quota| !quota.is_spent()) {
            let cost = quota.least_cost();
            quota.remaining = (quota.remaining - cost).max(cost);
        }
    }

    /// Records the `reply` to an attempt that was `sent`, when so many have `started`.
    ///
    /// Returns whether its counts would explain a refusal.
    pub(super) fn record(
        &mut self,
        sent: Started,
        started: u64,
        reply: &Feedback,
        max_wait: Duration,
    ) -> bool {
        let number = sent.number;
        let counts = reply
            .quotas
            .as_ref()
            .map_or(&[][..], |quotas| &quotas.counts);
        if reply.is_late() || matches!(reply.cause, Cause::Lost | Cause::Cancelled) {
            self.spend();
        } else if reply.is_accepted() {
            // The server no longer states a quota whose count has run out.
            let is_stated = |name| counts.iter().any(|count| Key::of(&count.name) == name);
            self.quotas
                .retain(|it| reply.started < it.until || is_stated(it.name));
        }
        let mut is_explained = false;
        for count in counts {
            let name = Key::of(&count.name);
            if self.quotas.len() < MAX_QUOTAS && self.quotas.iter().all(|quota| quota.name != name)
            {
                self.quotas
                    .push(Quota::new(name, count, number, reply.started));
            }
            let Some(quota) = self.quotas.iter_mut().find(|quota| quota.name == name) else {
                continue;
            };
            quota.members = self.share.members.into();
            let was_spent = quota.is_spent();
            let is_newer = quota.disproofs >= DISPROOFS || number >= quota.first_newer;
            if quota.learn(count, number, reply) {
                quota.hold(count, self.share, reply, max_wait);
                let is_disproof = was_spent
                    && is_newer
                    && reply.is_accepted()
                    && quota.is_spent()
                    && quota.stated.is_none();
                quota.disproofs = quota.disproofs.saturating_add(1) * u8::from(is_disproof);
                (quota.first_newer, quota.first_uncounted) = (started, started.min(number + 1));
            }
            let spread = if count.is_of_tokens { COST_SPREAD } else { 1.0 };
            let needed = (spread * quota.least_cost()).max(quota.given(sent.cost).unwrap_or(0.0));
            is_explained |= (count.remaining as f64) < needed && !quota.is_outdated();
        }
        is_explained
    }
}

impl Quota {
    fn new(name: Key, count: &Count, number: u64, started: Instant) -> Self {
        Self {
            name,
            is_of_tokens: count.is_of_tokens,
            members: 1.0,
            remaining: f64::INFINITY,
            counted: started,
            size: f64::INFINITY,
            until: started,
            probes: 0,
            stated: None,
            spent_since: None,
            disproofs: 0,
            first_newer: 0,
            first_current: 0,
            first_uncounted: 0,
            shortest_reset: None,
            refill: None,
            refill_in_flight: 0.0,
            window: None,
            last_accepted: 0,
            windows_in_flight: 0.0,
            patience: PROBE_AFTER,
            cost: Cost::new(Reading::of(count, number, started)),
        }
    }

    /// What one call needs. The mean includes other clients' use, so it is only for tokens.
    fn least_cost(&self) -> f64 {
        if self.is_of_tokens {
            self.cost.mean()
        } else {
            self.members
        }
    }

    fn is_spent(&self) -> bool {
        self.remaining < self.least_cost()
    }

    /// Whether the window of a count is over by the time that it arrives.
    fn is_outdated(&self) -> bool {
        self.windows_in_flight > 1.0
    }

    /// The units of a given `cost`, if this quota counts those. An estimate may be above the whole quota.
    fn given(&self, cost: GivenCost) -> Option<f64> {
        let cost = cost.filter(|_| self.is_of_tokens)?;
        Some((f64::from(cost.get()) * self.members).min(self.size))
    }

    /// The mean cost of the attempts `in_flight`, among which are those whose cost is `given`.
    fn mean_cost(&self, in_flight: usize, given: Load) -> f64 {
        if !self.is_of_tokens || given.calls == 0 {
            return self.cost.among(self.members);
        }
        let others = (in_flight as u64 - given.calls) as f64;
        (given.cost as f64 * self.members + others * self.cost.among(self.members))
            / in_flight as f64
    }

    /// From when enough remains for a call of this `cost`. `None` if it does now.
    fn covers_from(&self, cost: GivenCost) -> Option<Instant> {
        let Some(needed) = self.given(cost) else {
            return self.is_spent().then_some(self.until);
        };
        let refilled = || {
            self.time_to_refill(needed)
                .map(|wait| after(self.counted, wait))
        };
        let covered = (self.remaining < needed).then(|| refilled().unwrap_or(self.until));
        // The wait after a refusal holds for a small call too.
        covered.max(self.spent_since.and(Some(self.until)))
    }

    /// When one more attempt may ask for a new count.
    ///
    /// A refusal comes quickly. So the more probes are unanswered, the sooner the next goes. A call that
    /// `is_urgent` waits only as long as answers take, since the probe may be of a slow route.
    fn next_probe(&self, is_urgent: bool, in_flight: usize, last_start: Instant) -> Instant {
        let unanswered = self.probes.min(in_flight);
        let patience = if self.is_spent() && !is_urgent {
            PROBE_AFTER
        } else {
            self.patience
        };
        let gap = patience.div_f64(unanswered.max(1) as f64);
        self.until.max(after(last_start, gap))
    }

    /// How long after its count the quota has these `units`, if it is known to refill.
    fn time_to_refill(&self, units: f64) -> Option<Duration> {
        Duration::try_from_secs_f64((units - self.remaining) / self.refill?).ok()
    }

    /// Whether a call of this `cost` fits beside the units that are `running`.
    fn has_room(&self, running: f64, cost: GivenCost, is_urgent: bool) -> bool {
        let share = match is_urgent {
            true => 1.0,
            false => SHARE_IN_FLIGHT.max(self.windows_in_flight),
        };
        // With all of the refill in flight, a bucket would run empty.
        let units = self.remaining * share + self.refill_in_flight / 2.0;
        let wanted = running + self.given(cost).unwrap_or(self.cost.among(self.members));
        // What it takes to use the quota up within its window is rounded up, or a small one would stay half unused.
        let is_behind =
            running < self.remaining * self.windows_in_flight && wanted <= self.remaining;
        self.is_outdated() || wanted <= units || is_behind
    }

    /// Learns the refill and the cost from a `count`. Returns whether it is the newest.
    fn learn(&mut self, count: &Count, number: u64, reply: &Feedback) -> bool {
        let (remaining, is_newer) = (count.remaining as f64, number >= self.first_newer);
        // The reset of a refusal may be that of a penalty, or of a longer quota.
        let is_window =
            |it: &Duration| count.size.is_none() && !it.is_zero() && !reply.is_refusal();
        let window = count.reset.filter(is_window);
        self.window = self.window.max(window);
        // An attempt that a later one has overtaken was slow by itself, and the counts are no older for it.
        if reply.is_accepted() && number >= self.last_accepted {
            self.last_accepted = number;
            self.windows_in_flight = self
                .window
                .map_or(0.0, |it| reply.latency.div_duration_f64(it));
            self.patience = (reply.latency.saturating_mul(4)).clamp(PROBE_AFTER / 10, PROBE_AFTER);
        }
        if number < self.first_current {
            return false;
        }
        let is_renewed = is_newer && remaining > self.remaining;
        let rounding = count.size.map_or(ROUNDING, |_| Duration::ZERO);
        let has_grown = (count.reset.zip(self.shortest_reset))
            .is_some_and(|(reset, shortest)| reset > shortest + rounding);
        let is_bucket = has_grown && remaining < self.remaining && reply.started < self.until;
        if let Some(refill) = refill_of(count).filter(|_| is_bucket || self.refill.is_some()) {
            // A reset that is rounded up makes it seem less than it is.
            let refill = refill.max(self.refill.unwrap_or(0.0) * REFILL_KEPT);
            self.refill = Some(refill);
            self.refill_in_flight = refill * reply.latency.as_secs_f64();
        }
        let reading = Reading::of(count, number, reply.started);
        match (is_renewed, self.refill) {
            (true, None) => self.cost.restart(reading),
            (_, refill) => self.cost.add(reading, refill, reply.is_refusal()),
        }

        if is_renewed {
            (self.first_current, self.shortest_reset) = (number, None);
        }
        let is_newest = is_newer
            || remaining < self.remaining
            || reply.is_refusal() && remaining == self.remaining;
        if is_newest {
            (self.remaining, self.counted) = (remaining, reply.ended);
            self.size = reading.size;
            self.shortest_reset = self.shortest_reset.into_iter().chain(count.reset).min();
        }
        is_newest
    }

    /// Sets how long the newest `count` holds.
    fn hold(&mut self, count: &Count, share: Share, reply: &Feedback, max_wait: Duration) {
        let (now, is_spent) = (reply.ended, self.is_spent());
        let is_positive = |span: &Duration| !span.is_zero();
        let refilled = self.time_to_refill(self.least_cost()).filter(|_| is_spent);
        // A `Retry-After` outranks the reset.
        let asked = reply
            .wait
            .filter(|wait| is_spent && Some(*wait) != count.reset);
        let stated = (asked.filter(is_positive))
            .or(refilled)
            .or(count.reset.filter(is_positive))
            .max(share.wait(count, reply.is_refusal()));

        let is_still_spent = is_spent && reply.is_refusal();
        self.spent_since = is_still_spent.then(|| self.spent_since.unwrap_or(now));
        let guess = PROBE_AFTER.max((now - self.spent_since.unwrap_or(now)) / 4);
        self.until = after(now, stated.unwrap_or(guess).min(max_wait));
        self.probes = 0;
        self.stated = (stated.filter(|_| is_spent)).map(|length| Pause { since: now, length });
    }
}

/// The units a second that would fill the bucket by its reset.
fn refill_of(count: &Count) -> Option<f64> {
    let missing = count.size?.checked_sub(count.remaining)?;
    Some(missing as f64 / count.reset?.as_secs_f64()).filter(|refill| refill.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::classify::quotas;
    use crate::rt::wall_clock;
    use crate::testing::{headers, ms};

    #[test]
    fn attempts_that_bring_no_count_use_the_quota_up_to_its_last_call() {
        let (mut quota, now) = (AdvertisedQuota::default(), Instant::now());
        let headers = headers("x-ratelimit-remaining: 3\nx-ratelimit-reset: 60");
        let reply = Feedback {
            quotas: quotas(&headers, wall_clock).map(Box::new),
            ..Feedback::new(Cause::Success, now, now)
        };
        quota.record(Started::default(), 1, &reply, Duration::MAX);
        let remaining = [(); 3].map(|()| {
            quota.spend();
            quota.remaining()
        });
        assert_eq!(remaining, [2, 1, 1].map(Some));
    }

    #[test]
    fn enough_is_in_flight_to_use_a_small_quota_within_its_window() {
        let headers = headers("x-ratelimit-remaining: 6\nx-ratelimit-reset: 1");
        for (latency, most) in [(10, 1), (300, 2), (900, 6)] {
            let (mut quota, now) = (AdvertisedQuota::default(), Instant::now());
            let reply = Feedback {
                quotas: quotas(&headers, wall_clock).map(Box::new),
                ..Feedback::new(Cause::Success, now, now + ms(latency))
            };
            quota.record(Started::default(), 1, &reply, Duration::MAX);
            let is_full = |it: &usize| {
                quota
                    .next_turn(false, None, *it, 1 + *it as u64, now)
                    .is_some()
            };
            assert_eq!((0..9).find(is_full), Some(most), "{latency}");
        }
    }

    #[test]
    fn a_slow_answer_among_quick_ones_does_not_outdate_the_counts() {
        let headers = headers("x-ratelimit-remaining: 8\nx-ratelimit-reset: 1");
        let (mut quota, now) = (AdvertisedQuota::default(), Instant::now());
        for (number, started, ended) in [(1, 4_000, 4_010), (0, 0, 4_020)] {
            let reply = Feedback {
                quotas: quotas(&headers, wall_clock).map(Box::new),
                ..Feedback::new(Cause::Success, now + ms(started), now + ms(ended))
            };
            quota.record(
                Started {
                    number,
                    ..Started::default()
                },
                2,
                &reply,
                Duration::MAX,
            );
        }
        assert!(quota.next_turn(false, None, 2, 4, now).is_some());
    }
}
