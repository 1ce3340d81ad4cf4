//! The settings of one call.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{HeaderName, StatusCode};
use rand::RngExt;

use super::settings::Settings;
use super::{
    DefaultTimeouts, Hedge, MethodConfig, MethodKind, Overrides, Policy, Schedule, Timeout,
    TimeoutSetting,
};
use crate::classify::{IdempotencyRules, Safety, Unwrapper, only_reads};
use crate::limit::{Limits, MemoryLease};
use crate::sync::lock;
use crate::telemetry::Telemetry;
use crate::time::{Instant, earlier};
use crate::types::{AttemptResult, Class, Deadline, Event, Hook, RequestHead};

/// Everything that the user has said about one call: in the policy, in a gRPC service config or on
/// the request. The engine reads only this, so it does not know where a setting came from.
///
/// The rules are resolved before the first attempt and do not change afterwards. In the usual case
/// they only point to the policy, and cost no allocation.
pub(crate) struct Rules {
    settings: Arc<Settings>,
    custom: Option<Box<Custom>>,
    pub(crate) safety: Safety,
    /// Whether the request changes nothing, so that it may go to any tier at any time.
    pub(crate) is_read: bool,
    pub(crate) replay: Replay,
    /// Whether an error can prove that the request never arrived.
    pub(crate) trusts_unsent: bool,
    /// Whether the server's owner permits hedges of a request that is not known to be safe.
    pub(crate) is_hedging_permitted: bool,
    pub(crate) has_default_timeouts: bool,
    /// Whether a failure that reached the server is followed by the next attempt at once.
    pub(crate) skips_backoff: bool,
    /// Whether failed connects are repeated until the deadline, and do not count as attempts.
    pub(crate) waits_for_ready: bool,
}

/// How much is spent on being able to send the request again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replay {
    Never,
    /// Only a [`NotSent`](crate::NotSent) error could permit a retry. That comes before the body is
    /// read, so a stream is not recorded.
    IfCheap,
    Always,
}

/// The rules that most calls do not have.
struct Custom {
    /// Replaces the policy's.
    schedule: Schedule,
    /// The caller's own deadline.
    deadline: Option<Instant>,
}

impl Rules {
    /// The rules for a request to a layer that has the policy `layer`.
    ///
    /// `protocol` adds what the request's protocol prescribes. That outranks the policy, and is
    /// outranked by a route and then by the request's own overrides.
    #[inline(always)]
    pub(crate) fn for_request<P>(
        layer: Policy,
        head: &RequestHead<'_>,
        protocol: impl FnOnce(&mut Self) -> P,
    ) -> (Self, P) {
        let own = head.extension::<Policy>();
        let settings = match own {
            Some(own) => own.0.within(&layer.0),
            None => layer.0,
        };
        let route = settings
            .routes
            .iter()
            .position(|route| (route.matches)(head));
        let overrides = head.extension::<Overrides>();
        let declared = head.extension().copied();
        let declared = declared.or_else(|| overrides?.idempotency);
        let declared = declared.or_else(|| settings.routes[route?].overrides.idempotency);
        let safety = settings.idempotency.assess(head, declared);
        let mut rules = Self::new(settings, safety);
        rules.is_read = safety == Safety::Hedgeable && only_reads(head.method);
        if let Some(deadline) = head.extension::<Deadline>() {
            rules.add_deadline(deadline.instant());
        }
        let protocol = protocol(&mut rules);
        if let Some(route) = route {
            let custom = Custom::of(&mut rules.custom, &rules.settings);
            rules.settings.routes[route]
                .overrides
                .apply(&mut custom.schedule);
        }
        if let Some(overrides) = overrides {
            overrides.apply(rules.schedule_mut());
        }
        if let (Some(timeout), TimeoutSetting::Default) =
            (head.timeout, rules.schedule().timeouts.attempt)
        {
            rules.schedule_mut().timeouts.attempt = TimeoutSetting::Client(timeout);
        }
        (rules, protocol)
    }

    /// The rules for an operation that the user guarantees to be safe to repeat.
    pub(crate) fn for_operation(policy: &Policy) -> Self {
        Self::new(policy.0.clone(), Safety::Repeatable)
    }

    #[inline]
    fn new(settings: Arc<Settings>, safety: Safety) -> Self {
        Self {
            custom: None,
            safety,
            is_read: false,
            replay: Replay::Never,
            trusts_unsent: settings.retry_unsent,
            is_hedging_permitted: false,
            has_default_timeouts: true,
            skips_backoff: false,
            waits_for_ready: false,
            settings,
        }
    }

    #[inline]
    pub(crate) fn schedule(&self) -> &Schedule {
        self.custom
            .as_ref()
            .map_or(&self.settings.schedule, |custom| &custom.schedule)
    }

    /// For resolving the rules. The policy's own schedule is left alone.
    pub(crate) fn schedule_mut(&mut self) -> &mut Schedule {
        &mut self.custom().schedule
    }

    /// The caller's own deadline.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.custom.as_ref()?.deadline
    }

    /// For resolving the rules. The earliest deadline counts.
    pub(crate) fn add_deadline(&mut self, deadline: Instant) {
        self.custom().deadline = earlier(self.deadline(), Some(deadline));
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    #[inline]
    pub(crate) fn idempotency(&self) -> &IdempotencyRules {
        &self.settings.idempotency
    }

    /// For resolving the rules, once all else is known.
    #[inline]
    pub(crate) fn resolve_replay(&mut self, has_transparent_retry: bool) {
        let has_proofs = || {
            self.trusts_unsent
                || !self.settings.classifiers.is_empty()
                || !self.settings.not_applied_statuses.is_empty()
        };
        self.replay = match self.schedule().max_attempts {
            _ if has_transparent_retry => Replay::Always,
            1 => Replay::Never,
            _ if self.is_repeatable() || has_proofs() => Replay::Always,
            _ => Replay::IfCheap,
        };
    }

    pub(crate) fn grpc_method_kind(&self, path: &str) -> MethodKind {
        self.settings
            .grpc_methods
            .as_ref()
            .map(|methods| methods.for_path(path))
            .unwrap_or_default()
    }

    pub(crate) fn grpc_method(&self, path: &str) -> Option<Arc<MethodConfig>> {
        self.settings.grpc.as_ref()?.for_path(path)
    }

    #[inline]
    pub(crate) fn is_repeatable(&self) -> bool {
        self.safety >= Safety::Repeatable
    }

    #[inline]
    pub(crate) fn attempt_timeout(&self) -> Option<Timeout> {
        self.schedule().timeouts.attempt(self.default_timeouts())
    }

    #[inline]
    pub(crate) fn total_timeout(&self) -> Option<Timeout> {
        self.schedule().timeouts.total(self.default_timeouts())
    }

    /// When an attempt gets a parallel copy, if that is safe for this request.
    #[inline]
    pub(crate) fn hedge(&self) -> Option<Hedge> {
        let is_safe = self.safety == Safety::Hedgeable || self.is_hedging_permitted;
        self.schedule().hedge.filter(|_| is_safe)
    }

    #[inline]
    pub(crate) fn deadline_header(&self) -> Option<&HeaderName> {
        self.settings.deadline_header.as_ref()
    }

    pub(crate) fn marks_exhausted(&self) -> bool {
        self.settings.mark_exhausted
    }

    /// The memory in which the request's body may be recorded.
    pub(crate) fn replay_memory(&self) -> MemoryLease {
        let limit = if self.replay == Replay::Always {
            self.settings.replay_limit
        } else {
            0
        };
        MemoryLease::new(self.limits().memory.clone(), limit)
    }

    #[inline]
    pub(crate) fn is_not_applied(&self, status: StatusCode) -> bool {
        self.settings.not_applied_statuses.contains(&status)
    }

    pub(crate) fn is_transient(&self, status: StatusCode) -> bool {
        status.as_u16() >= 400 && self.settings.transient_statuses.contains(&status)
    }

    pub(crate) fn unwrappers(&self) -> &[Hook<Unwrapper>] {
        &self.settings.unwrappers
    }

    #[inline]
    pub(crate) fn has_classifier(&self) -> bool {
        !self.settings.classifiers.is_empty() || self.settings.service.is_some()
    }

    /// What the user's classifiers say. The one added last is asked first, and a preset's rules last.
    pub(crate) fn classify(&self, result: &AttemptResult<'_>) -> Option<Class> {
        self.settings
            .classifiers
            .iter()
            .rev()
            .find_map(|classify| classify(result))
            .or_else(|| self.settings.service?.classify(result))
    }

    /// What the user's wait parsers say, or else a preset's rules.
    pub(crate) fn parse_wait(&self, result: &AttemptResult<'_>) -> Option<Duration> {
        self.settings
            .wait_parsers
            .iter()
            .find_map(|parse| parse(result))
            .or_else(|| self.settings.service?.wait(result, SystemTime::now()))
    }

    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        !self.settings.observers.is_empty() || self.telemetry().sees_every_call()
    }

    #[inline]
    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.settings.telemetry
    }

    pub(crate) fn notify(&self, event: &Event<'_>) {
        for observer in &self.settings.observers {
            observer(event);
        }
    }

    /// A uniform random number from 0 up to 1.
    pub(crate) fn draw(&self) -> f64 {
        match &self.settings.seeded {
            Some(generator) => lock(generator).random(),
            None => rand::random(),
        }
    }

    fn custom(&mut self) -> &mut Custom {
        Custom::of(&mut self.custom, &self.settings)
    }

    #[inline]
    fn default_timeouts(&self) -> DefaultTimeouts {
        match (self.has_default_timeouts, self.is_repeatable()) {
            (false, _) => DefaultTimeouts::Neither,
            (true, true) => DefaultTimeouts::Both,
            (true, false) => DefaultTimeouts::TotalOnly,
        }
    }
}

impl Custom {
    fn of<'a>(custom: &'a mut Option<Box<Self>>, settings: &Settings) -> &'a mut Self {
        custom.get_or_insert_with(|| {
            Box::new(Self {
                schedule: settings.schedule.clone(),
                deadline: None,
            })
        })
    }
}
