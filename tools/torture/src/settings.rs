//! What a seed chooses: the features of a world, and the schedule that each reload draws anew.

use std::sync::LazyLock;
use std::time::Duration;

use http::{HeaderName, StatusCode};
use rand::RngExt;
use rand::rngs::SmallRng;
use tower_safe_retry::grpc::ServiceConfig;
use tower_safe_retry::{
    Backoff, Breaker, Budget, BufferResponseLayer, Class, Ejection, Endpoints, Pacing, Policy,
};

pub const MOST_ATTEMPTS: u32 = 6;
pub const MAX_WAIT: Duration = Duration::from_secs(5);
pub const RESERVE: u32 = 60;
pub const REPLAY_MEMORY: usize = 20_000;
/// The lists of primary endpoints. The first has every host.
pub const LISTS: [&[&str]; 4] = [
    &["http://a", "http://b", "http://c"],
    &["http://c", "http://b", "http://a"],
    &["http://b", "http://c"],
    &["http://a"],
];

/// Its methods are idempotent.
static SERVICE_CONFIG: LazyLock<ServiceConfig> = LazyLock::new(|| {
    let json = r#"{"methodConfig": [
        {"name": [{"service": "shop.Retried"}], "retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.02s",
            "maxBackoff": "0.2s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}},
        {"name": [{"service": "shop.Hedged"}], "hedgingPolicy": {"maxAttempts": 4, "hedgingDelay": "0.03s",
            "nonFatalStatusCodes": ["UNAVAILABLE"]}}
    ]}"#;
    json.parse().unwrap()
});

/// What stays the same for a whole world.
#[derive(Debug)]
pub struct Features {
    pub trusts_unsent: bool,
    pub has_shared_pause: bool,
    pub has_endpoints: bool,
    pub budget: BudgetKind,
    pub buffer: Option<BufferResponseLayer>,
    pub resumes: bool,
    pub reconciles: bool,
    /// Whether a lookup cancels the write. If not, the servers apply each write at most once.
    pub cancels: bool,
    pub shares_credentials: bool,
    pub has_tokens: bool,
    pub has_side_calls: bool,
    pub concurrency: Option<usize>,
    /// The schedule of a second retry layer, outside the first.
    pub outer: Option<Schedule>,
    proof: u8,
    has_breaker: bool,
    ejects: bool,
    pub has_health_check: bool,
    pub wait_for_ready: Option<Duration>,
    /// With pacing, which of its limits are set.
    pub pacing: Option<u8>,
    generates_keys: bool,
    ready_in_call: bool,
    marks_hops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BudgetKind {
    Off,
    Default,
    /// A reserve that nothing adds to, so that each token can be accounted for.
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub attempts: u32,
    /// `None` leaves the default, as it does for the total timeout.
    pub attempt_timeout: Option<Duration>,
    pub total_timeout: Option<Duration>,
    backoff: Duration,
    max_retry_after: Duration,
    /// The outer `None` leaves the default.
    hedge_after: Option<Option<Duration>>,
    hedges_at_percentile: bool,
    replay_limit: usize,
    seed: u64,
}

pub fn pick<T: Copy>(dice: &mut SmallRng, choices: &[T]) -> T {
    choices[dice.random_range(0..choices.len())]
}

pub fn millis(dice: &mut SmallRng, choices: &[u64]) -> Duration {
    Duration::from_millis(pick(dice, choices))
}

fn pacing(kind: u8) -> Pacing {
    let pacing = Pacing::new().max_wait(MAX_WAIT);
    match kind {
        0 => pacing,
        1 => pacing.max_in_flight(2),
        2 => pacing.at_most(10, Duration::from_millis(100)),
        _ => pacing.max_in_flight(8).max_queued(5),
    }
}

impl Features {
    pub fn draw(dice: &mut SmallRng) -> Self {
        let (whole, small) = (
            BufferResponseLayer::new(1 << 20),
            BufferResponseLayer::new(500),
        );
        let buffers = [whole, small, whole.failures_only(), whole.first_frame()];
        Self {
            trusts_unsent: dice.random(),
            has_shared_pause: dice.random_bool(0.3),
            has_endpoints: dice.random(),
            budget: pick(
                dice,
                &[BudgetKind::Off, BudgetKind::Default, BudgetKind::Fixed],
            ),
            buffer: dice.random_bool(0.6).then(|| pick(dice, &buffers)),
            resumes: dice.random_bool(0.4),
            reconciles: dice.random_bool(0.25),
            cancels: dice.random(),
            shares_credentials: dice.random_bool(0.2),
            has_tokens: dice.random_bool(0.2),
            concurrency: dice.random_bool(0.25).then(|| pick(dice, &[1, 4, 30])),
            outer: dice.random_bool(0.25).then(|| Schedule::draw(dice)),
            proof: dice.random_range(0..3),
            has_side_calls: dice.random_bool(0.3),
            has_breaker: dice.random_bool(0.4),
            ejects: dice.random_bool(0.85),
            has_health_check: dice.random_bool(0.2),
            wait_for_ready: dice.random_bool(0.25).then(|| millis(dice, &[80, 5_000])),
            pacing: dice.random_bool(0.3).then(|| dice.random_range(0..4)),
            generates_keys: dice.random_bool(0.2),
            ready_in_call: dice.random_bool(0.3),
            marks_hops: dice.random_bool(0.2),
        }
    }

    /// Each reload draws the primary hosts anew, and whether there is a fallback.
    pub fn endpoints(&self, dice: &mut SmallRng) -> Option<Endpoints> {
        let primary = Endpoints::new(pick(dice, &LISTS))
            .unwrap()
            .named("a")
            .unwrap();
        let primary = primary
            .ejection(self.ejects.then(Ejection::new))
            .share_credentials(self.shares_credentials);
        self.has_endpoints.then(|| match dice.random() {
            true => primary.fallback(["http://dr"]).unwrap(),
            false => primary,
        })
    }

    /// A policy with shared state of its own, as one from a config file has.
    pub fn policy(&self, schedule: Schedule, endpoints: Option<Endpoints>) -> Policy {
        let budget = match self.budget {
            BudgetKind::Off => None,
            BudgetKind::Default => Some(Budget::new()),
            BudgetKind::Fixed => Some(
                Budget::new()
                    .ratio(0, 1)
                    .reserve(RESERVE)
                    .refill_every(Duration::MAX),
            ),
        };
        self.safety(schedule.policy())
            .budget(budget)
            .endpoints(endpoints)
            .breaker(
                self.has_breaker
                    .then(|| Breaker::new().failures(4).max_held(20)),
            )
            .pacing(self.pacing.map(pacing))
            .shared_pause(self.has_shared_pause)
            .total_replay_limit(REPLAY_MEMORY)
            .ready_in_call(self.ready_in_call)
            .mark_exhausted(self.marks_hops)
            .deadline_header(
                self.marks_hops
                    .then_some(HeaderName::from_static("x-time-left")),
            )
    }

    /// The servers answer 429 only before they apply a request.
    pub fn safety(&self, policy: Policy) -> Policy {
        let policy = policy
            .retry_unsent(self.trusts_unsent)
            .wait_for_ready(self.wait_for_ready)
            .generate_keys(self.generates_keys)
            .grpc(SERVICE_CONFIG.clone());
        match self.proof {
            0 => policy,
            1 => policy.not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]),
            _ => policy.classifier(|result| (result.status()? == 429).then_some(Class::NotApplied)),
        }
    }
}

impl Schedule {
    pub fn draw(dice: &mut SmallRng) -> Self {
        Self {
            attempts: dice.random_range(1..=MOST_ATTEMPTS),
            attempt_timeout: dice
                .random_bool(0.6)
                .then(|| millis(dice, &[30, 300, 5_000])),
            total_timeout: dice
                .random_bool(0.6)
                .then(|| millis(dice, &[200, 3_000, 60_000])),
            backoff: millis(dice, &[0, 10, 500]),
            max_retry_after: millis(dice, &[0, 1_000, 30_000]),
            hedge_after: dice
                .random_bool(0.4)
                .then(|| dice.random_bool(0.75).then(|| millis(dice, &[0, 15, 200]))),
            hedges_at_percentile: dice.random_bool(0.1),
            replay_limit: pick(dice, &[0, 3_000, 1 << 20]),
            seed: dice.random(),
        }
    }

    pub fn policy(&self) -> Policy {
        let mut policy = Policy::new()
            .seed(self.seed)
            .max_attempts(self.attempts)
            .backoff(Backoff::exponential(self.backoff, 8 * self.backoff))
            .max_retry_after(self.max_retry_after)
            .replay_limit(self.replay_limit);
        policy = self
            .hedge_after
            .into_iter()
            .fold(policy, Policy::hedge_after);
        if self.hedges_at_percentile {
            policy = policy.hedge_at_percentile(0.8);
        }
        let policy = self
            .attempt_timeout
            .into_iter()
            .fold(policy, Policy::attempt_timeout);
        self.total_timeout
            .into_iter()
            .fold(policy, Policy::total_timeout)
    }
}
