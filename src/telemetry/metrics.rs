//! Metrics through the `metrics` facade.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use metrics::{Gauge, Unit, counter, gauge, histogram};

use crate::classify::grpc::code;
use crate::rt::{Instant, after};
use crate::shared::{Limits, Scope};
use crate::sync::lock;
use crate::types::{AttemptRecord, Event, EventKind, QuotaSnapshot, State};

/// Origins come from the traffic and endpoints from discovery, so only this many of each have a gauge at a time.
const MAX_LABELS: usize = 100;
/// A look at all endpoints takes their lock, so without a change there is one at most this often.
const REFRESH: Duration = Duration::from_secs(1);

/// The metrics of one client.
#[derive(Debug)]
pub(crate) struct Metrics {
    client: Arc<str>,
    labels: Mutex<Labels>,
    /// Done by the first call, since the recorder may be installed after the policy is made.
    described: Once,
}

/// The values that have been used as labels.
#[derive(Debug, Default)]
struct Labels {
    origins: HashSet<Arc<str>>,
    endpoints: HashSet<Arc<str>>,
    /// Those of them that have left their list, and when that was seen.
    left: HashMap<Arc<str>, Instant>,
    next_refresh: Option<Instant>,
}

/// One call's part in the metrics. However the call ends, dropping this lowers its gauges.
pub(crate) struct CallMetrics {
    metrics: Arc<Metrics>,
    scope: Scope,
    started: Instant,
    _in_flight: Counted,
    /// With the time since which the call is held.
    held: Option<(Counted, Instant)>,
    queued: Option<Counted>,
}

struct Counted(Gauge);

impl Metrics {
    pub(crate) fn new(client: &str) -> Arc<Self> {
        Arc::new(Self {
            client: client.into(),
            labels: Mutex::default(),
            described: Once::new(),
        })
    }

    pub(crate) fn client(&self) -> Arc<str> {
        self.client.clone()
    }
}

impl CallMetrics {
    pub(crate) fn new(metrics: Arc<Metrics>, scope: Scope) -> Self {
        metrics.described.call_once_force(|_| describe());
        let in_flight = gauge!("safe_retry_calls_in_flight", "client" => metrics.client());
        Self {
            metrics,
            scope,
            started: Instant::now(),
            _in_flight: Counted::new(in_flight),
            held: None,
            queued: None,
        }
    }

    /// Counts the call as held, until its next attempt starts.
    pub(crate) fn hold(&mut self) {
        let gauge = || gauge!("safe_retry_calls_held", "client" => self.metrics.client());
        self.held
            .get_or_insert_with(|| (Counted::new(gauge()), Instant::now()));
    }

    /// Counts the call as queued, until its next attempt starts.
    pub(crate) fn queue(&mut self) {
        let gauge = gauge!("safe_retry_calls_queued", "client" => self.metrics.client());
        self.queued = Some(Counted::new(gauge));
    }

    /// Sets the gauges of the pacing for the call's origin, which has this `authority`.
    pub(crate) fn set_pace(&self, authority: &str, quotas: &[QuotaSnapshot]) {
        let Some(origin) = quotas.first().and_then(|_| self.origin_label(authority)) else {
            return;
        };
        let tightest = |limit: fn(&QuotaSnapshot) -> Option<f64>| {
            quotas.iter().filter_map(limit).reduce(f64::min)
        };
        let set = |name: &'static str, limit: Option<f64>| {
            let gauge = gauge!(name, "client" => self.metrics.client(), "origin" => origin.clone());
            gauge.set(limit.unwrap_or(f64::INFINITY));
        };
        set("safe_retry_pacing_rate", tightest(|it| it.rate));
        let in_flight = tightest(|it| Some(it.max_in_flight? as f64));
        set("safe_retry_pacing_in_flight_limit", in_flight);
        let remaining = tightest(|it| Some(it.remaining? as f64));
        set("safe_retry_pacing_remaining", remaining);
        if let Some(fleet) = quotas.iter().find_map(|it| it.fleet.as_ref()) {
            set("safe_retry_fleet_members", Some(fleet.members.into()));
            set(
                "safe_retry_fleet_connected",
                Some(fleet.is_connected.into()),
            );
        }
    }

    /// Sets the gauge of each endpoint. A gauge cannot be removed, so one that has left gets no value.
    pub(crate) fn set_endpoints(&self, limits: &Limits, has_changed: bool) {
        if !self.scope.is_balanced {
            return;
        }
        let (mut labels, now) = (lock(&self.metrics.labels), Instant::now());
        if !has_changed && labels.next_refresh > Some(now) {
            return;
        }
        labels.next_refresh = Some(after(now, REFRESH));
        let set = |endpoint: Arc<str>, value: f64| {
            gauge!("safe_retry_endpoint_up", "client" => self.metrics.client(), "endpoint" => endpoint).set(value);
        };
        let endpoints = limits.endpoint_snapshots(now);
        let listed: HashSet<_> = endpoints.iter().map(|it| it.origin.as_str()).collect();
        // A label is free again only after a while, so a list that changes wildly adds few series.
        let labels = &mut *labels;
        let (known, left) = (&mut labels.endpoints, &mut labels.left);
        left.retain(|endpoint, _| !listed.contains(&**endpoint));
        for endpoint in known.iter().filter(|it| !listed.contains(&***it)) {
            left.entry(endpoint.clone()).or_insert(now);
            set(endpoint.clone(), 0.0);
        }
        for (endpoint, _) in left.extract_if(|_, since| now - *since >= REFRESH) {
            known.remove(&endpoint);
        }
        for endpoint in &endpoints {
            if let Some(label) = label(&mut labels.endpoints, &endpoint.origin) {
                set(label, f64::from(endpoint.state == State::EndpointReady));
            }
        }
    }

    pub(crate) fn record(&mut self, event: &Event<'_>, limits: &Limits) {
        let client = self.metrics.client();
        // How long a call is held is known only afterwards.
        let wait = match event.kind() {
            EventKind::StateChanged(_) => return,
            EventKind::Waiting(wait) => self.held.is_none().then_some(wait),
            _ => {
                self.queued = None;
                self.held.take().map(|(_, since)| since.elapsed())
            }
        };
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            histogram!("safe_retry_wait_seconds", "client" => client.clone()).record(wait);
        }
        match event.kind() {
            EventKind::AttemptStarted(number) => {
                if event.is_hedge() {
                    counter!("safe_retry_hedges_total", "client" => client).increment(1);
                } else if number > 1 {
                    counter!("safe_retry_retries_total", "client" => client).increment(1);
                }
            }
            EventKind::AttemptEnded(attempt) => {
                let result = result_label(attempt);
                counter!("safe_retry_attempts_total", "client" => client.clone(), "result" => result).increment(1);
                histogram!("safe_retry_attempt_duration_seconds", "client" => client)
                    .record(attempt.elapsed());
            }
            EventKind::Finished(report) => self.end(event, report.outcome().as_str(), limits),
            EventKind::Dropped => self.end(event, "dropped", limits),
            EventKind::Waiting(_) | EventKind::GrpcStatus(_) | EventKind::StateChanged(_) => {}
        }
    }

    fn end(&self, event: &Event<'_>, outcome: &'static str, limits: &Limits) {
        let (client, now) = (self.metrics.client(), Instant::now());
        counter!("safe_retry_calls_total", "client" => client.clone(), "outcome" => outcome)
            .increment(1);
        histogram!("safe_retry_call_duration_seconds", "client" => client.clone())
            .record(now - self.started);
        if let Some(origin) = self.origin_label(event.authority())
            && let Some(balance) = limits.balance(&self.scope, now)
        {
            gauge!("safe_retry_budget_balance", "client" => client, "origin" => origin)
                .set(balance as f64);
        }
    }

    /// All endpoints of a set share one budget and one pace.
    fn origin_label(&self, authority: &str) -> Option<Arc<str>> {
        let set = self.scope.is_balanced.then_some("endpoints");
        label(
            &mut lock(&self.metrics.labels).origins,
            set.unwrap_or(authority),
        )
    }
}

impl Counted {
    fn new(gauge: Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

fn describe() {
    macro_rules! describe {
        ($($kind:ident $name:literal $unit:ident $help:literal)+) => {
            $(metrics::$kind!(concat!("safe_retry_", $name), Unit::$unit, $help);)+
        };
    }
    describe! {
        describe_counter "calls_total" Count "Calls that have ended, by outcome."
        describe_counter "attempts_total" Count "Attempts that have ended, by result."
        describe_counter "retries_total" Count "Retries sent."
        describe_counter "hedges_total" Count "Hedges sent."
        describe_histogram "call_duration_seconds" Seconds "Time of a call."
        describe_histogram "attempt_duration_seconds" Seconds "Time of an attempt."
        describe_histogram "wait_seconds" Seconds "Time of a backoff, a pause or a stay in a queue."
        describe_gauge "calls_in_flight" Count "Calls that have not ended."
        describe_gauge "calls_held" Count "Calls whose next attempt has to wait."
        describe_gauge "calls_queued" Count "Calls in the queue of the pacing or a circuit."
        describe_gauge "pacing_rate" CountPerSecond "Attempts that the pacing lets go."
        describe_gauge "pacing_in_flight_limit" Count "Attempts that may be in flight."
        describe_gauge "pacing_remaining" Count "Attempts left in the quota."
        describe_gauge "fleet_members" Count "Members that share the quota."
        describe_gauge "fleet_connected" Count "1 if the fleet's store answers, else 0."
        describe_gauge "budget_balance" Count "Retries that the budget can pay for."
        describe_gauge "endpoint_up" Count "1 if ready, 0 if ejected or removed."
    }
}

/// `None` if `value` is new and there is no room for it.
fn label(known: &mut HashSet<Arc<str>>, value: &str) -> Option<Arc<str>> {
    if known.len() < MAX_LABELS && !known.contains(value) {
        known.insert(value.into());
    }
    known.get(value).cloned()
}

fn result_label(attempt: &AttemptRecord) -> &'static str {
    match (attempt.error, attempt.grpc_code, attempt.status) {
        (Some(kind), ..) => kind.as_str(),
        (_, Some(grpc_code), _) => code::name(grpc_code),
        (.., Some(status)) => match status.as_u16() {
            ..200 => "1xx",
            200..300 => "2xx",
            300..400 => "3xx",
            429 => "429",
            400..500 => "4xx",
            _ => "5xx",
        },
        // It was cancelled, or it is a success of `Policy::run`.
        (None, None, None) => "none",
    }
}
