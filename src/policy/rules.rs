//! The settings of one call.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, StatusCode};
use rand::RngExt;

use super::settings::{Observer, Settings};
use super::{
    DefaultTimeouts, Hedge, MethodConfig, MethodKind, Overrides, Policy, Schedule, Timeout,
    TimeoutSetting,
};
use crate::classify::{IdempotencyRules, KeyLines, Safety, Unwrapper, is_unfinished, only_reads};
use crate::presets::{Api, RequestTraits};
use crate::rt::{Instant, earlier, wall_clock};
use crate::shared::{Entry, FollowsBody, Limits, MemoryLease};
use crate::sync::lock;
use crate::telemetry::{Mistake, Telemetry};
use crate::types::{
    AttemptResult, Class, Deadline, Event, Hook, Idempotency, PreviouslySent, RequestHead, Resend,
};

/// Everything that the user has said about one call: in the policy, in a gRPC service config or on
/// the request. The engine reads only this, so it does not know where a setting came from.
///
/// The rules are resolved before the first attempt and do not change afterwards. In the usual case
/// they only point to the policy, and cost no allocation.
pub(crate) struct Rules {
    /// The request's own policy, or else the layer's.
    settings: Arc<Settings>,
    /// The layer's policy, if the request has its own. Limits and telemetry are always the layer's.
    layer: Option<Arc<Settings>>,
    /// Replaces that of the `settings`.
    schedule: Option<Arc<Schedule>>,
    /// The caller's own deadline.
    deadline: Option<Instant>,
    pub(crate) safety: Safety,
    /// Whether the request changes nothing, so that it may go to any tier at any time.
    pub(crate) is_read: bool,
    /// Whether an earlier process may have sent this write, and no lookup has ruled that out.
    pub(crate) was_previously_sent: bool,
    /// Present if an outer layer has sent the request before.
    pub(crate) resend: Option<Box<Resend>>,
    pub(crate) traits: RequestTraits,
    /// Whether an outer layer follows the response's body to its end.
    pub(crate) is_body_followed: bool,
    pub(crate) replay: Replay,
    /// Whether an error can prove that the request never arrived.
    pub(crate) trusts_unsent: bool,
    /// Whether only an error of one of our own clients can.
    pub(crate) needs_own_client: bool,
    /// Whether a redirect leaves the request undone, since nothing will follow it.
    fails_on_redirect: bool,
    /// Whether the server's owner permits hedges of a request that is not known to be safe.
    pub(crate) is_hedging_permitted: bool,
    pub(crate) has_default_timeouts: bool,
    /// Whether failed connects are repeated until the deadline, and do not count as attempts.
    pub(crate) reconnects: bool,
}

/// The request extension of a caller whose client follows no redirects, and who does not follow them either.
#[derive(Clone, Copy)]
pub(crate) struct NoRedirects;

/// How much is spent on being able to send the request again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replay {
    Never,
    /// Only a [`NotSent`](crate::NotSent) error could permit a retry. That comes before the body is
    /// read, so a stream is not recorded.
    IfCheap,
    Always,
}

impl Rules {
    /// Makes the rules of a layer's policy those of the request with this `head`.
    ///
    /// `protocol` adds what the request's protocol prescribes. That outranks the policy, and is
    /// outranked by a route and then by the request's own overrides.
    ///
    /// Returns what its key headers hold. They are not looked for in a read that is safe without one.
    pub(crate) fn apply_request(
        &mut self,
        head: &RequestHead<'_>,
        protocol: impl FnOnce(&mut Self),
    ) -> KeyLines {
        let follows_redirects = self
            .settings
            .own_client
            .as_ref()
            .map(|it| it.follows_redirects);
        let own_client = follows_redirects.is_some();
        if let Some(Policy(own)) = head.extension() {
            self.layer = Some(own.under(mem::replace(&mut self.settings, own.clone())));
        }
        let settings = &*self.settings;
        self.traits = (settings.api.traits)(head);
        let route = settings.route(head);
        let is_reading = only_reads(head.method);
        let key = match is_reading && settings.has_usual_methods() {
            true => KeyLines::default(),
            false => settings.idempotency.key_lines(head.headers),
        };
        self.safety = settings.safety(head, route, self.traits, key);
        if let Some(layer) = &self.layer {
            self.safety = self.safety.min(layer.safety_limit(head));
        }
        self.needs_own_client = own_client;
        self.trusts_unsent = settings.retry_unsent || own_client;

        self.is_read = self.safety == Safety::Hedgeable && is_reading;
        // A proxy passes the redirect of a read on to its own caller.
        self.fails_on_redirect = follows_redirects == Some(false) && !is_reading;
        protocol(self);
        if let Some(index) = route {
            self.apply_route(index);
        }
        if !head.extensions.is_empty() {
            self.apply_extensions(head);
        }
        if (head.timeout.is_some() || self.traits.is_slow)
            && let TimeoutSetting::Default = self.schedule().timeouts.attempt
        {
            let limit = head
                .timeout
                .map_or(TimeoutSetting::Set(None), TimeoutSetting::Client);
            self.schedule_mut().timeouts.attempt = limit;
        }
        key
    }

    fn apply_route(&mut self, index: usize) {
        let route = &self.settings.routes[index];
        match &mut self.schedule {
            None => self.schedule = Some(route.schedule.0.clone()),
            Some(own) => route.overrides.apply(Arc::make_mut(own)),
        }
    }

    fn apply_extensions(&mut self, head: &RequestHead<'_>) {
        let deadline = head.extension().copied().map(Deadline::instant);
        self.deadline = earlier(self.deadline, deadline);
        self.fails_on_redirect |= head.extension::<NoRedirects>().is_some();
        self.is_body_followed = head.extension::<FollowsBody>().is_some();
        self.resend = head.extension().cloned().map(Box::new);
        self.was_previously_sent =
            !self.is_read && head.extension::<PreviouslySent>().is_some() && self.resend.is_none();
        if let Some(overrides) = head.extension::<Overrides>() {
            overrides.apply(self.schedule_mut());
        }
        if let Some(left) = self.resend.as_ref().and_then(|it| it.time_left) {
            self.schedule_mut().timeouts.shorten_to(left);
        }
    }

    /// The rules for an operation that the user guarantees to be safe to repeat.
    pub(crate) fn for_operation(policy: &Policy) -> Self {
        Self {
            safety: Safety::Repeatable,
            ..Self::new(policy.clone())
        }
    }

    /// What a `policy` says of any call.
    pub(crate) fn new(Policy(settings): Policy) -> Self {
        Self {
            layer: None,
            schedule: None,
            deadline: Deadline::inherited().map(Deadline::instant),
            safety: Safety::Unknown,
            is_read: false,
            was_previously_sent: false,
            resend: None,
            traits: RequestTraits::default(),
            is_body_followed: false,
            replay: Replay::Never,
            trusts_unsent: settings.retry_unsent,
            needs_own_client: false,
            fails_on_redirect: false,
            is_hedging_permitted: false,
            has_default_timeouts: true,
            reconnects: false,
            settings,
        }
    }

    pub(crate) fn schedule(&self) -> &Schedule {
        self.schedule.as_deref().unwrap_or(&self.settings.schedule)
    }

    /// For resolving the rules. The policy's own schedule is left alone.
    pub(crate) fn schedule_mut(&mut self) -> &mut Schedule {
        let copy = || Arc::new(self.settings.schedule.clone());
        Arc::make_mut(self.schedule.get_or_insert_with(copy))
    }

    /// For a download, whose requests an inner retry layer times, hedges and holds.
    pub(crate) fn leave_attempts_to_inner_layer(&mut self) {
        let total = self.total_timeout();
        let schedule = self.schedule_mut();
        if let Some(Timeout::Idle(span)) = total {
            schedule.timeouts.default_total = span;
        }
        schedule.timeouts.attempt = TimeoutSetting::Set(None);
        (schedule.hedge, schedule.wait_for_ready) = (None, None);
    }

    /// The caller's own deadline.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// For resolving the rules. The earliest deadline counts.
    pub(crate) fn add_deadline(&mut self, deadline: Instant) {
        self.deadline = earlier(self.deadline, Some(deadline));
    }

    pub(crate) fn policy_of_layer(&self) -> Policy {
        Policy(self.layer.as_ref().unwrap_or(&self.settings).clone())
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.layer().limits
    }

    /// The credentials that the layer's own client adds to each request.
    pub(crate) fn credentials_of_client(&self) -> &[HeaderName] {
        self.layer()
            .own_client
            .as_ref()
            .map_or(&[], |it| &it.credentials)
    }

    pub(crate) fn stages(&self) -> Option<&'static Entry> {
        self.schedule().stages.0.or(self.layer().schedule.stages.0)
    }

    pub(crate) fn is_paced(&self) -> bool {
        self.limits().pacing.is_some()
    }

    pub(crate) fn api(&self) -> &'static Api {
        self.settings.api
    }

    pub(crate) fn idempotency(&self) -> &IdempotencyRules {
        &self.settings.idempotency
    }

    /// Whether a generated key would count. A request's own policy cannot bring back a header that
    /// the layer's has ruled out.
    fn may_generate_key(&self) -> bool {
        let (own, layer) = (self.idempotency(), &self.layer().idempotency);
        let is_counted = |name| layer.key_headers.contains(name) || layer.has_default_key_header();
        own.key_headers.first().is_none_or(is_counted)
    }

    /// The safety of a request whose key has to be generated or tidied. `None` for any other.
    pub(crate) fn safety_before_key(&self, key: KeyLines) -> Option<Safety> {
        let safety = match self.safety {
            Safety::Repeatable if self.traits.wants_key && !key.has_key => Safety::Unknown,
            safety => safety,
        };
        // A new key would not protect a write that an earlier process has sent.
        let is_due = self.idempotency().needs_preparing(key, safety)
            && !self.awaits_lookup()
            && (safety != Safety::Unknown || self.may_generate_key());
        is_due.then_some(safety)
    }

    /// Gives a request of this `safety` one clear key, which may make it safer. Returns whether it has one.
    pub(crate) fn prepare_key(&mut self, headers: &mut HeaderMap, safety: Safety) -> bool {
        let keys = self.idempotency();
        if keys.key_headers.is_empty() {
            self.telemetry().warnings.log_once(Mistake::NoKeyHeader);
        }
        let earlier = self.resend.as_ref().and_then(|it| it.key.clone());
        let prepared = keys.prepare_key(headers, safety, earlier);
        self.safety = self.safety.max(prepared);
        prepared == Safety::Repeatable
    }

    /// For resolving the rules, once all else is known.
    pub(crate) fn resolve_replay(&mut self, has_transparent_retry: bool) {
        self.replay = match self.schedule().max_attempts {
            _ if has_transparent_retry => Replay::Always,
            // Pacing takes back an attempt that has had to wait for a login.
            1 if !self.is_paced() => Replay::Never,
            _ if self.is_repeatable() || self.accepts_proof() => Replay::Always,
            _ => Replay::IfCheap,
        };
    }

    /// Whether a preset permits a retry after a failing response, and the user has not ruled that out.
    pub(crate) fn repeats_after_failure(&self) -> bool {
        self.traits.repeats_after_failure
            && self.safety != Safety::Forbidden
            && self.settings.has_usual_methods()
            && self.layer().has_usual_methods()
    }

    /// Whether a result could show that the request was not applied, other than by a `NotSent`.
    pub(crate) fn accepts_proof(&self) -> bool {
        self.trusts_unsent
            || self.api().has_refusals
            || !self.settings.classifiers.is_empty()
            || !self.settings.not_applied_statuses.is_empty()
    }

    pub(crate) fn grpc_method_kind(&self, head: &RequestHead<'_>) -> MethodKind {
        let methods = self.settings.grpc_methods.as_ref();
        methods
            .map(|it| it.for_path(head.path()))
            .unwrap_or_default()
    }

    pub(crate) fn grpc_method(&self, head: &RequestHead<'_>) -> Option<Arc<MethodConfig>> {
        self.settings.grpc.as_ref()?.for_path(head.path())
    }

    pub(crate) fn is_repeatable(&self) -> bool {
        self.safety >= Safety::Repeatable
    }

    /// `None` if nothing says that the request may be repeated, and nothing forbids it.
    pub(crate) fn idempotency_of_request(&self) -> Option<Idempotency> {
        match self.safety {
            Safety::Forbidden => Some(Idempotency::NotIdempotent),
            Safety::Unknown => None,
            Safety::Repeatable | Safety::Hedgeable => Some(Idempotency::Idempotent),
        }
    }

    /// Whether an outer layer has sent this write before, and that send may still be applied.
    pub(crate) fn has_inherited_doubt(&self) -> bool {
        !self.is_read && self.resend.as_ref().is_some_and(|it| it.is_in_doubt)
    }

    /// Whether the request must not be sent until a lookup has found out what became of it.
    pub(crate) fn awaits_lookup(&self) -> bool {
        self.was_previously_sent && !self.is_repeatable()
    }

    pub(crate) fn attempt_timeout(&self) -> Option<Timeout> {
        self.schedule().timeouts.attempt(self.default_timeouts())
    }

    pub(crate) fn total_timeout(&self) -> Option<Timeout> {
        self.schedule().timeouts.total(self.default_timeouts())
    }

    /// Neither of those is shorter than this.
    pub(crate) fn least_timeout(&self) -> Option<Duration> {
        (self.schedule().timeouts).lower_bound(self.default_timeouts())
    }

    /// Whether the user has set a total timeout.
    pub(crate) fn has_fixed_total(&self) -> bool {
        matches!(self.schedule().timeouts.total, TimeoutSetting::Set(Some(_)))
    }

    /// When an attempt gets a parallel copy, if that is safe for this request.
    pub(crate) fn hedge(&self) -> Option<Hedge> {
        let is_safe = self.safety == Safety::Hedgeable || self.is_hedging_permitted;
        self.schedule().hedge.filter(|_| is_safe)
    }

    pub(crate) fn deadline_header(&self) -> Option<&HeaderName> {
        self.settings.deadline_header.as_ref()
    }

    pub(crate) fn marks_exhausted(&self) -> bool {
        self.settings.mark_exhausted
    }

    /// The memory in which the request's body may be recorded.
    pub(crate) fn replay_memory(&self) -> MemoryLease {
        let limit = (self.replay == Replay::Always).then_some(self.schedule().replay_limit);
        MemoryLease::new(self.limits().memory.clone(), limit.unwrap_or(0))
    }

    /// Whether any setting might take a 2xx for a failure.
    pub(crate) fn reviews_successes(&self) -> bool {
        let statuses = &self.settings.not_applied_statuses;
        self.traits.may_fail_late
            || !self.settings.classifiers.is_empty()
            || statuses.iter().any(StatusCode::is_success)
    }

    pub(crate) fn is_not_applied(&self, status: StatusCode) -> bool {
        self.settings.not_applied_statuses.contains(&status)
    }

    pub(crate) fn is_transient(&self, status: StatusCode) -> bool {
        status.as_u16() >= 400 && self.settings.transient_statuses.contains(&status)
    }

    /// Whether this answer to a request of this `method` is a redirect that counts as a failure.
    pub(crate) fn is_failing_redirect(&self, method: &Method, status: StatusCode) -> bool {
        self.fails_on_redirect && is_unfinished(method, status)
    }

    /// Whether a response with this `status` needs a report even after one attempt, for that of the other hops.
    pub(crate) fn is_hop(&self, status: Option<StatusCode>) -> bool {
        let is_redirect = status.is_some_and(|it| is_unfinished(&Method::GET, it));
        (is_redirect || self.resend.is_some())
            && (self.layer().own_client.as_ref()).is_some_and(|it| it.follows_redirects)
    }

    pub(crate) fn unwrappers(&self) -> &[Hook<Unwrapper>] {
        &self.settings.unwrappers
    }

    /// What the user's classifiers say. The one added last is asked first.
    pub(crate) fn classify(&self, result: &AttemptResult<'_>) -> Option<Class> {
        let mut classifiers = self.settings.classifiers.iter().rev();
        classifiers.find_map(|it| it(result))
    }

    /// What the user's wait parsers say, or else a preset's rules, which may go by the call's `longest` wait so far.
    pub(crate) fn parse_wait(
        &self,
        result: &AttemptResult<'_>,
        longest: Duration,
    ) -> Option<Duration> {
        let by_api = || (self.api().wait)(result, longest, wall_clock());
        let mut parsers = self.settings.wait_parsers.iter();
        parsers.find_map(|parse| parse(result)).or_else(by_api)
    }

    pub(crate) fn is_observed(&self) -> bool {
        !self.observers().is_empty() || self.telemetry().sees_every_call()
    }

    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.layer().telemetry
    }

    /// Either policy may ask for this.
    pub(crate) fn hides_paths(&self) -> bool {
        self.telemetry().hides_paths || self.settings.telemetry.hides_paths
    }

    pub(crate) fn notify(&self, event: &Event<'_>) {
        for observer in self.observers() {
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

    fn layer(&self) -> &Settings {
        self.layer.as_ref().unwrap_or(&self.settings)
    }

    /// A request's own policy that has no observers keeps the layer's.
    fn observers(&self) -> &[Hook<Observer>] {
        match &*self.settings.observers {
            [] => &self.layer().observers,
            own => own,
        }
    }

    fn default_timeouts(&self) -> DefaultTimeouts {
        match (self.has_default_timeouts, self.is_repeatable()) {
            (false, _) => DefaultTimeouts::Neither,
            (true, true) => DefaultTimeouts::Both,
            (true, false) => DefaultTimeouts::TotalOnly,
        }
    }
}
