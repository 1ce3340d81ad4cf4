//! The keys of the budget, the breaker, the pacing and the endpoints.
//!
//! Each is built when the config is applied, so that two policies from one config share no state.

use std::time::Duration;

use super::field::{Field, Result, Table};
use super::value::Value;
use crate::limit::{Breaker, Budget, Ejection, Endpoints, Pacing};
use crate::policy::Policy;
use crate::types::EndpointError;

#[derive(Clone, Default)]
pub(super) struct BudgetConfig {
    ratio: Option<(u32, u32)>,
    window: Option<Duration>,
    reserve: Option<u32>,
    refill_every: Option<Duration>,
}

#[derive(Clone, Default)]
pub(super) struct BreakerConfig {
    failures: Option<u32>,
    probe_interval: Option<(Duration, Duration)>,
    hold_for: Option<Duration>,
    max_held: Option<usize>,
}

#[derive(Clone, Default)]
pub(super) struct PacingConfig {
    at_most: Option<Vec<(u32, Duration)>>,
    max_in_flight: Option<usize>,
    max_wait: Option<Duration>,
    max_queued: Option<usize>,
}

#[derive(Clone, Default)]
pub(super) struct EndpointsConfig {
    primary: Vec<String>,
    #[cfg(feature = "dns")]
    resolve: Option<String>,
    fallback: Vec<String>,
    share_credentials: Option<bool>,
    named: Option<String>,
    ejection: Option<Option<Ejection>>,
}

pub(super) fn read_budget(field: Field) -> Result<Option<BudgetConfig>> {
    switch_or_table(field, |table| {
        Ok(BudgetConfig {
            ratio: table.get("ratio", ratio)?,
            window: table.get("window", Field::duration)?,
            reserve: table.get("reserve", |field| field.number(0..=u32::MAX))?,
            refill_every: table.get("refill_every", Field::duration)?,
        })
    })
}

pub(super) fn set_budget(policy: Policy, config: Option<BudgetConfig>) -> Policy {
    let budget = config.map(|config| {
        let budget = policy.0.limits.budget.clone().unwrap_or_default();
        let budget = set(budget, config.ratio, |budget, (retries, successes)| {
            budget.ratio(retries, successes)
        });
        let budget = set(budget, config.window, Budget::window);
        let budget = set(budget, config.reserve, Budget::reserve);
        set(budget, config.refill_every, Budget::refill_every)
    });
    policy.budget(budget)
}

pub(super) fn read_breaker(field: Field) -> Result<Option<BreakerConfig>> {
    switch_or_table(field, |table| {
        Ok(BreakerConfig {
            failures: table.get("failures", |field| field.number(1..=u32::MAX))?,
            probe_interval: table.get("probe_interval", probe_interval)?,
            hold_for: table.get("hold_for", Field::duration)?,
            max_held: table.get("max_held", |field| field.number(0..=usize::MAX))?,
        })
    })
}

pub(super) fn set_breaker(policy: Policy, config: Option<BreakerConfig>) -> Policy {
    let breaker = config.map(|config| {
        let breaker = policy.0.limits.breaker.clone().unwrap_or_default();
        let breaker = set(breaker, config.failures, Breaker::failures);
        let breaker = set(breaker, config.probe_interval, |breaker, (first, max)| {
            breaker.probe_interval(first, max)
        });
        let breaker = set(breaker, config.hold_for, Breaker::hold_for);
        set(breaker, config.max_held, Breaker::max_held)
    });
    policy.breaker(breaker)
}

pub(super) fn read_pacing(field: Field) -> Result<Option<PacingConfig>> {
    switch_or_table(field, |table| {
        Ok(PacingConfig {
            at_most: table.get("at_most", rates)?,
            max_in_flight: table.get("max_in_flight", |field| field.number(1..=usize::MAX))?,
            max_wait: table.get("max_wait", Field::duration)?,
            max_queued: table.get("max_queued", |field| field.number(0..=usize::MAX))?,
        })
    })
}

pub(super) fn set_pacing(policy: Policy, config: Option<PacingConfig>) -> Policy {
    let pacing = config.map(|config| {
        let pacing = policy.0.limits.pacing.clone().unwrap_or_default();
        let pacing = set(pacing, config.at_most, |pacing, rates| {
            let add = |pacing: Pacing, (attempts, period)| pacing.at_most(attempts, period);
            rates.into_iter().fold(pacing.without_rates(), add)
        });
        let pacing = set(pacing, config.max_in_flight, Pacing::max_in_flight);
        let pacing = set(pacing, config.max_wait, Pacing::max_wait);
        set(pacing, config.max_queued, Pacing::max_queued)
    });
    policy.pacing(pacing)
}

/// Reads one rate, or a list of them.
fn rates(field: Field) -> Result<Vec<(u32, Duration)>> {
    let one = attempts_in_a_period(field.clone()).map(|rate| vec![rate]);
    one.or_else(|error| {
        let rates = field.list(attempts_in_a_period).ok();
        rates.filter(|rates| !rates.is_empty()).ok_or(error)
    })
}

/// Reads "100/60s", "100/min", "100 per minute" or `[100, "60s"]`.
fn attempts_in_a_period(field: Field) -> Result<(u32, Duration)> {
    let error = field.error(r#"must be attempts over a period, such as "100/60s" or "5/s""#);
    let text = match field.text() {
        Ok(text) => text.to_ascii_lowercase().replace(" per ", "/"),
        Err(_) => field
            .list(Field::string)
            .map_or(String::new(), |parts| parts.join("/")),
    };
    let read = |(attempts, period): (&str, &str)| {
        let (attempts, period) = (attempts.replace(['_', ','], ""), period.trim());
        let one = if period.starts_with(char::is_alphabetic) {
            "1"
        } else {
            ""
        };
        let period = Field::root(Value::Text(format!("{one}{period}")))
            .timeout()
            .ok()?;
        Some((
            attempts.trim().parse().ok().filter(|count| *count > 0)?,
            period,
        ))
    };
    text.split_once('/').and_then(read).ok_or(error)
}

/// Reads a list of origins, or a table that has one.
pub(super) fn read_endpoints(field: Field) -> Result<Option<EndpointsConfig>> {
    let (origins, refused) = (
        |field: Field| field.list(Field::string),
        field.error("is refused"),
    );
    let config = field.or_off(|field| {
        if !field.has_named_keys() {
            return Ok(EndpointsConfig {
                primary: origins(field)?,
                ..EndpointsConfig::default()
            });
        }
        field.table(|table| {
            Ok(EndpointsConfig {
                primary: table.get("primary", origins)?.unwrap_or_default(),
                #[cfg(feature = "dns")]
                resolve: table.get("resolve", Field::string)?,
                fallback: table.get("fallback", origins)?.unwrap_or_default(),
                share_credentials: table.get("share_credentials", Field::flag)?,
                named: table.get("named", Field::string)?,
                ejection: table.get("ejection", read_ejection)?,
            })
        })
    })?;
    match config.as_ref().map(EndpointsConfig::build) {
        Some(Err(error)) => Err(format!("{refused}: {error}")),
        _ => Ok(config),
    }
}

fn read_ejection(field: Field) -> Result<Option<Ejection>> {
    switch_or_table(field, |table| {
        let count = |field: Field| field.number(1..=u32::MAX);
        let margin = |field: Field| {
            let error = field.error(r#"must be a share such as 0.15 or "15%""#);
            field.fraction().ok_or(error)
        };
        let ejection = set(
            Ejection::new(),
            table.get("failures", count)?,
            Ejection::failures,
        );
        let interval = table.get("probe_interval", probe_interval)?;
        let ejection = set(ejection, interval, |it, (first, max)| {
            it.probe_interval(first, max)
        });
        let ejection = set(
            ejection,
            table.get("outlier_failures", count)?,
            Ejection::outlier_failures,
        );
        let factor = table.get("outlier_factor", |field| field.number(1.0..=1_000.0))?;
        let ejection = set(ejection, factor, Ejection::outlier_factor);
        Ok(set(
            ejection,
            table.get("outlier_margin", margin)?,
            Ejection::outlier_margin,
        ))
    })
}

pub(super) fn set_endpoints(policy: Policy, config: Option<EndpointsConfig>) -> Policy {
    policy.endpoints(config.and_then(|config| config.build().ok()))
}

impl EndpointsConfig {
    /// The lookups of a name start with the first call, so that reading a config makes none.
    fn primary(&self) -> std::result::Result<Endpoints, EndpointError> {
        #[cfg(feature = "dns")]
        if let Some(origin) = &self.resolve {
            if !self.primary.is_empty() {
                return Err(EndpointError::new(
                    "`resolve` cannot be set beside `primary`".into(),
                ));
            }
            return Endpoints::unresolved(origin, crate::limit::system_lookup);
        }
        Endpoints::new(&self.primary)
    }

    fn build(&self) -> std::result::Result<Endpoints, EndpointError> {
        let mut endpoints = set(self.primary()?, self.ejection, Endpoints::ejection);
        if !self.fallback.is_empty() {
            endpoints = endpoints.fallback(&self.fallback)?;
        }
        endpoints = set(
            endpoints,
            self.share_credentials,
            Endpoints::share_credentials,
        );
        self.named
            .iter()
            .try_fold(endpoints, |endpoints, name| endpoints.named(name))
    }
}

/// A table of settings, or just on or off. `None` is off.
fn switch_or_table<T: Default>(
    field: Field,
    read: fn(&mut Table) -> Result<T>,
) -> Result<Option<T>> {
    if field.text().is_err() {
        return field.table(read).map(Some);
    }
    let error = field.error("must be a table, true or false");
    Ok(field.flag().or(Err(error))?.then(T::default))
}

/// Reads "1/5", 0.2 or "20%".
fn ratio(field: Field) -> Result<(u32, u32)> {
    const PARTS: u32 = 10_000;
    let pair = |(retries, successes): (&str, &str)| {
        Some((retries.trim().parse().ok()?, successes.trim().parse().ok()?))
    };
    let of_share = field
        .fraction()
        .map(|share| ((share * f64::from(PARTS)).round() as u32, PARTS));
    let ratio = field.text()?.split_once('/').and_then(pair).or(of_share);
    ratio
        .filter(|(_, successes)| *successes > 0)
        .ok_or_else(|| {
            field.error(r#"must be retries over successes, such as "1/5", or a share up to 1"#)
        })
}

fn probe_interval(field: Field) -> Result<(Duration, Duration)> {
    let error =
        field.error(r#"must be the first interval and the longest, such as ["50ms", "500ms"]"#);
    match field.list(Field::duration)?[..] {
        [only] if !only.is_zero() => Ok((only, only)),
        [first, max] if !first.is_zero() && first <= max => Ok((first, max)),
        _ => Err(error),
    }
}

fn set<T, V>(target: T, value: Option<V>, setter: impl FnMut(T, V) -> T) -> T {
    value.into_iter().fold(target, setter)
}
