//! What the shared limits know of a call: its keys, and its name.

use std::num::NonZeroU64;
use std::time::Duration;

use http::Method;

use super::{GivenCost, Key};
use crate::rt::Instant;
use crate::types::{Priority, Tier, UriText, mask_path};

/// The part of the shared limits that applies to one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    /// The key of the health and the latencies: the origin, or the set of endpoints.
    pub(crate) origin: Key,
    /// The key of the budget, of the limits that pacing is given, and as a rule of the pause.
    pub(super) partition: Key,
    /// The key of a learnt quota: the partition, split by credentials unless the user has chosen it.
    pub(super) account: Key,
    pub(super) pauses_by_account: bool,
    /// Whether the request is meant for the endpoints.
    pub(crate) is_balanced: bool,
    /// Whether those are the addresses of a name.
    pub(crate) follows_name: bool,
    /// The only tier that may see its credentials. `None` if any may.
    pub(super) credentials_for: Option<Tier>,
    pub(super) throttling: Throttling,
    /// The same for all calls that pacing holds in the same queues.
    pub(crate) pacing: Option<PacingId>,
}

/// How gRPC's throttle, if there is one, applies to a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Throttling {
    #[default]
    None,
    /// No policy of the config covers the method. Its failures do not drain the throttle, so the
    /// budget has to limit its retries too.
    WithBudget,
    Alone,
}

impl Scope {
    /// Whether the request's credentials are not meant for this `tier`.
    pub(crate) fn is_foreign(&self, tier: Tier) -> bool {
        self.credentials_for.is_some_and(|own| own != tier)
    }

    /// Splits the account by the `new` key of a layer inside, in place of the `old`. Returns whether that changes it.
    pub(crate) fn change_account(&mut self, old: Key, new: Key) -> bool {
        let is_change = old != new && self.account != self.partition;
        if is_change {
            self.account = (u64::from(self.account) ^ u64::from(old) ^ u64::from(new)).into();
        }
        is_change
    }

    pub(crate) fn pause_key(&self, tier: Tier) -> Key {
        let key = match self.pauses_by_account {
            true => self.account,
            false => self.partition,
        };
        match tier {
            Tier::Primary => key,
            Tier::Fallback => Key::of(&key),
        }
    }
}

/// Names the queues of one partition of one pacing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PacingId(pub(super) NonZeroU64);

/// What a call is for. Shared state takes its name from the call that makes it.
#[derive(Clone, Copy)]
pub(crate) struct CallName<'a> {
    /// The host and the port.
    pub(crate) origin: &'a str,
    /// An operation has none.
    pub(crate) route: Option<(&'a Method, &'a str)>,
    pub(crate) hides_path: bool,
}

/// A call, as the shared limits see it.
pub(crate) trait CallInfo {
    fn scope(&self) -> &Scope;

    fn name(&self) -> CallName<'_>;

    fn uri(&self) -> UriText<'_>;

    /// An operation has none.
    fn method(&self) -> Option<&Method>;

    fn priority(&self) -> Priority;

    fn cost(&self) -> GivenCost;

    /// The longest wait of a server that it keeps to, if it is `paced_until` then.
    fn max_retry_after(&self, paced_until: Option<Instant>, now: Instant) -> Duration;

    /// A uniform random number from 0 up to 1.
    fn draw(&self) -> f64;
}

impl CallName<'_> {
    pub(super) fn route_text(&self) -> String {
        match self.route {
            Some((method, path)) if !self.hides_path => format!("{method} {}", mask_path(path)),
            Some((method, _)) => method.to_string(),
            None => String::new(),
        }
    }
}
