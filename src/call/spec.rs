//! What a call is about. It is fixed before the first attempt.

use std::time::Duration;

use http::header::HOST;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};

use super::nested::identity::Identity;
use super::protocol::Protocol;
use crate::body::{BufferFiller, BufferHandle, OuterBuffer};
use crate::classify::{
    KeyLines, Stream, asks_for_stream, content_length, is_watch, without_credentials,
};
use crate::message::{Incoming, Outgoing, SavedHead};
use crate::policy::{Hedge, Policy, Replay, Rules};
use crate::rt::{Instant, after};
use crate::shared::{CallInfo, CallName, Candidate, GivenCost, Key, Limits, Placement, Scope};
use crate::telemetry::Mistake;
use crate::types::{Outcome, Priority, Report, RequestHead, UriText, set_header};

/// The request of a call, and the rules for it.
pub(crate) struct CallSpec {
    pub(crate) rules: Rules,
    pub(crate) head: SavedHead,
    pub(super) protocol: Protocol,
    pub(super) scope: Scope,
    pub(super) identity: Identity,
}

/// What is done about an attempt that seems to hang.
pub(super) enum Overdue {
    /// It keeps running beside one copy.
    Hedge,
    /// It is dropped, if a retry can follow.
    TimeOut,
    /// It keeps all the time of its call.
    Wait,
}

impl CallSpec {
    /// A call with these `rules`, and so far without a request.
    pub(super) fn new(rules: Rules) -> Self {
        Self {
            rules,
            head: SavedHead::default(),
            protocol: Protocol::default(),
            scope: Scope::default(),
            identity: Identity::default(),
        }
    }

    /// Takes on a `request` to the retry layer, which gets an idempotency key if the policy says so.
    ///
    /// `service` is the key of its limits if it names no origin.
    pub(super) fn read_request(&mut self, request: &mut impl Outgoing, service: Key, now: Instant) {
        let mut head = request.head();
        let (origin, mut key) = self.resolve(&head, service, now);
        if !self.rules.is_read
            && let Some(safety) = self.rules.safety_before_key(key)
        {
            key.has_key = self.rules.prepare_key(request.headers_mut(), safety);
            head = request.head();
        }
        (self.rules).resolve_replay(self.protocol.has_transparent_retry());
        self.head.save(&head, self.rules.replay);
        self.identity = Identity::new(&head, origin, key, &self.rules, &self.scope);
    }

    /// Finds the rules, the protocol and the shared limits of a request. Returns the key of its URI, and
    /// what its key headers hold.
    fn resolve(&mut self, head: &RequestHead<'_>, service: Key, now: Instant) -> (Key, KeyLines) {
        let Self {
            rules, protocol, ..
        } = self;
        let key_lines = rules.apply_request(head, |rules| protocol.detect(head, rules, now));
        if head.extension::<OuterBuffer>().is_some() {
            rules.telemetry().warnings.log_once(Mistake::BufferOutside);
        }
        let origin = Key::of_uri(head.uri);
        // A request that names no origin is known by its `Host`, or else by its service.
        let key = match head.uri.authority {
            "" => Key::of_host(head).unwrap_or(service),
            _ => origin,
        };
        self.scope = (rules.limits()).scope(head, key, rules.api(), protocol.throttling());
        (origin, key_lines)
    }

    /// A request that a layer outside the retry layer follows to the end of its response.
    pub(crate) fn of_response(head: &RequestHead<'_>, policy: &Policy, now: Instant) -> Self {
        let mut spec = Self::new(Rules::new(policy.clone()));
        let Self {
            rules, protocol, ..
        } = &mut spec;
        rules.apply_request(head, |rules| protocol.detect(head, rules, now));
        if head.method == Method::GET && rules.is_repeatable() {
            rules.replay = Replay::Always;
        }
        spec.head.save(head, spec.rules.replay);
        spec.scope = spec.limits().scope_without_origin();
        spec
    }

    /// The rules that a retry layer with this `policy` would have for a request.
    pub(crate) fn rules_for(head: &RequestHead<'_>, policy: &Policy, now: Instant) -> Rules {
        let mut rules = Rules::new(policy.clone());
        rules.apply_request(head, |rules| Protocol::default().detect(head, rules, now));
        rules
    }

    /// The operation of [`Policy::run`].
    pub(crate) fn of_operation(policy: &Policy) -> Self {
        Self {
            scope: policy.limits().scope_without_origin(),
            ..Self::new(Rules::for_operation(policy))
        }
    }

    /// Whether it was made [for a response](Self::of_response).
    pub(super) fn is_download(&self) -> bool {
        self.identity.request.is_none() && self.head.method().is_some()
    }

    pub(super) fn limits(&self) -> &Limits {
        self.rules.limits()
    }

    /// What rules out any attempt now.
    pub(super) fn obstacle(&self) -> Option<Outcome> {
        match self.limits().is_shutting_down() {
            true => Some(Outcome::ShuttingDown),
            false => self.rules.awaits_lookup().then_some(Outcome::NotIdempotent),
        }
    }

    /// An attempt after so many are `spent`, for which the inner service is ready, and which cannot wait.
    pub(super) fn candidate(&self, spent: u32) -> Candidate<'static> {
        let is_last = spent.saturating_add(1) >= self.rules.schedule().max_attempts;
        Candidate {
            id: 0,
            is_last,
            is_write: !self.rules.is_read,
            is_repeatable: self.rules.is_repeatable() && !is_last,
            trusts_unsent: self.rules.trusts_unsent && !is_last,
            is_unpaid: false,
            hangs_since: None,
            is_ready: true,
            wait_until: None,
        }
    }

    /// Sends the `request` to the endpoint of this `placement`.
    pub(super) fn place(&self, request: &mut impl Outgoing, mut placement: Placement) {
        placement.has_added_host = self.add_host(request.headers_mut(), &placement);
        placement.asked = self.identity.request.map(|it| it.origin.into());
        placement.is_unnamed = !self.head.has_authority();
        request.set_origin(placement.address());
        if self.scope.is_foreign(placement.tier()) {
            self.remove_credentials(request);
        }
        request.insert_extension(placement);
    }

    /// Names the service in `Host`, where a client would take the address from the URI. Returns whether it has.
    fn add_host(&self, headers: &mut HeaderMap, placement: &Placement) -> bool {
        // On HTTP/2, `Host` must not differ from the URI's authority (RFC 9113, section 8.3.1).
        let is_wanted = self.scope.follows_name
            && !placement.is_fallback()
            && self.head.version() != Version::HTTP_2
            && !headers.contains_key(HOST);
        let name = || HeaderValue::from_str(placement.logical().authority.as_str());
        is_wanted && name().is_ok_and(|name| set_header(headers, &HOST, name))
    }

    /// The user info has gone with the origin.
    fn remove_credentials(&self, request: &mut impl Outgoing) {
        if let Some(query) = without_credentials(self.head.uri().query()) {
            request.set_query(&query);
        }
        let headers = request.headers_mut();
        self.rules.idempotency().remove_credentials(headers);
        // reqwest adds a default header only to a request that lacks it.
        for name in self.rules.credentials_of_client() {
            set_header(headers, name, HeaderValue::from_static(""));
        }
    }

    /// What is done about an attempt that outlasts the default attempt timeout.
    ///
    /// Its server may only be slow. A write that is abandoned may then land after the caller's next
    /// one, unless a key or a precondition stops it. A copy of any other request may be billed.
    pub(super) fn when_overdue(&self) -> Overdue {
        let Self { rules, head, .. } = self;
        if rules.is_read {
            return match rules.schedule().hedge {
                Some(Hedge::Never) => Overdue::Wait,
                // Each copy of an upgrade would open a session.
                _ if head.is_upgrade() => Overdue::TimeOut,
                _ => Overdue::Hedge,
            };
        }
        let has_key = || head.idempotency_key(rules.idempotency()).is_some();
        match head.method().is_none() || has_key() || head.has_precondition() {
            true => Overdue::TimeOut,
            false => Overdue::Wait,
        }
    }

    /// When an attempt that starts `now` beside so many `others` gets a parallel copy, if it gets one.
    pub(super) fn hedge_at(&self, others: usize, now: Instant) -> Option<Instant> {
        let delay = match self.rules.hedge()? {
            Hedge::Never => return None,
            Hedge::After(delay) => delay,
            // If the copy is that slow too, the server is, and a stall must not use up the attempts and the budget.
            Hedge::AtPercentile(_) if others > 0 => return None,
            Hedge::AtPercentile(fraction) => self.limits().latency(&self.scope, fraction, now)?,
        };
        Some(after(now, delay))
    }

    /// Whether a copy, now that it is due, may help the attempt that `started` then, and cost no other call its retry.
    pub(super) fn may_hedge(&self, started: Instant, now: Instant) -> bool {
        let may_help = !matches!(self.rules.hedge(), Some(Hedge::AtPercentile(_)))
            || self.limits().may_hedge(&self.scope, started);
        may_help && self.limits().has_spare_budget(&self.scope, now)
    }

    /// The status of a `response` that is a success by its protocol, if no further rule can apply to
    /// it: the policy has none for a success, and no inner layer has marked it.
    pub(super) fn plain_success(&self, response: &(impl Incoming + ?Sized)) -> Option<StatusCode> {
        let (status, headers, marks) =
            (response.status(), response.headers(), response.extensions());
        let is_marked = || {
            marks.get::<Report>().is_some()
                || (!BufferHandle::has_arrived(marks)
                    && BufferFiller::of(marks, false).is_some_and(|it| !it.is_plain()))
        };
        let is_plain = status.is_success()
            && !self.rules.reviews_successes()
            && self.protocol.failure_code(status, headers).is_none()
            && (marks.is_empty() || !is_marked());
        is_plain.then_some(status)
    }

    /// False if neither an inner layer nor the preset can want to wait for the body of `response`.
    pub(crate) fn may_buffer(&self, response: &impl Incoming) -> bool {
        match response.extensions() {
            marks if marks.is_empty() => !self.rules.api().reads_failures.is_empty(),
            marks => !BufferHandle::has_arrived(marks),
        }
    }

    /// The buffer of `response`, if an attempt lasts until that is filled.
    pub(crate) fn buffer(&self, response: &dyn Incoming) -> Option<BufferFiller> {
        let buffer = BufferFiller::of(response.extensions(), self.may_fail_late(response))?;
        Some(match self.rules.api().is_llm {
            true => buffer.until_content(),
            false => buffer,
        })
    }

    /// Whether the body of `response` may rightly stay silent for any time.
    pub(crate) fn is_live_stream(&self, response: &dyn Incoming) -> bool {
        let (uri, headers) = (self.head.uri(), response.headers());
        let asks_for_stream = asks_for_stream(uri.path(), uri.query());
        Stream::of(headers).is_some() || is_watch(asks_for_stream, response.status(), headers)
    }

    /// How long a read of the body of the call's last `response` may wait. An outer layer that
    /// follows the body has a limit of its own.
    pub(crate) fn body_timeout(&self, response: &dyn Incoming) -> Option<Duration> {
        let has_length = content_length(response.headers()).is_some();
        let timeout = self.rules.schedule().timeouts.body(has_length);
        timeout.filter(|_| !self.rules.is_body_followed && !self.is_live_stream(response))
    }

    /// Whether the preset cannot judge `response` without its body, which is not buffered.
    pub(crate) fn lacks_body(&self, response: &dyn Incoming) -> bool {
        let statuses = self.rules.api().reads_failures;
        (self.may_fail_late(response) || statuses.contains(&response.status().as_u16()))
            && self.head.method() != Some(&Method::HEAD)
            && content_length(response.headers()) != Some(0)
            && self.buffer(response).is_none()
    }

    /// Whether only its body shows if `response` is a success.
    pub(super) fn may_fail_late(&self, response: &dyn Incoming) -> bool {
        self.rules.traits.may_fail_late && response.status() == StatusCode::OK
    }
}

impl CallInfo for CallSpec {
    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn name(&self) -> CallName<'_> {
        let uri = self.head.uri();
        let set = self.scope.is_balanced.then_some("endpoints");
        CallName {
            origin: set.unwrap_or(uri.authority()),
            route: self.head.method().map(|method| (method, uri.path())),
            hides_path: self.rules.hides_paths(),
        }
    }

    fn uri(&self) -> UriText<'_> {
        self.head.uri()
    }

    fn method(&self) -> Option<&Method> {
        self.head.method()
    }

    fn priority(&self) -> Priority {
        self.rules.schedule().priority
    }

    fn cost(&self) -> GivenCost {
        self.rules.schedule().cost
    }

    fn max_retry_after(&self, paced_until: Option<Instant>, now: Instant) -> Duration {
        let schedule = self.rules.schedule();
        match paced_until {
            Some(until) if schedule.has_default_max_retry_after => until - now,
            _ => schedule.max_retry_after,
        }
    }

    fn draw(&self) -> f64 {
        self.rules.draw()
    }
}
