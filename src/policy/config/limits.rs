//! The keys of the budget, the breaker, the pacing and the endpoints.
//!
//! Each is built when the config is applied, so that two policies from one config share no state.

use std::time::Duration;

use super::changes::{Changes, Reader, setters};
use super::field::{Field, Result};
use super::value::Value;
use crate::policy::Policy;
#[cfg(feature = "redis")]
use crate::shared::Fleet;
use crate::shared::{Breaker, Budget, Ejection, Endpoints, Pacing, Unit};
use crate::types::EndpointError;

/// `None` turns the feature off.
type Switch<T> = Option<Changes<T>>;

#[derive(Clone, Default)]
pub(super) struct EndpointsConfig {
    primary: Vec<String>,
    #[cfg(feature = "dns")]
    resolve: Option<String>,
    fallback: Vec<String>,
    share_credentials: bool,
    named: Option<String>,
    ejection: Option<Option<Ejection>>,
}

pub(super) fn read_budget(field: Field) -> Result<Switch<Budget>> {
    switch_or_table(field, |keys| {
        keys.key("ratio", ratio, |it: Budget, (retries, successes)| {
            it.ratio(retries, successes)
        })?;
        setters! { keys, Budget {
            window: Field::duration,
            reserve: |field| field.number(0..=u32::MAX),
            refill_every: Field::duration,
        }}
        Ok(())
    })
}

pub(super) fn set_budget(policy: Policy, switch: Switch<Budget>) -> Policy {
    let old = policy.0.limits.budget.clone().unwrap_or_default();
    policy.budget(switch.map(|changes| changes.apply(old)))
}

pub(super) fn read_breaker(field: Field) -> Result<Switch<Breaker>> {
    switch_or_table(field, |keys| {
        keys.key("failures", count, Breaker::failures)?;
        keys.key("probe_interval", probe_interval, |it, (first, max)| {
            it.probe_interval(first, max)
        })?;
        keys.key("hold_for", Field::duration, Breaker::hold_for)?;
        keys.key("max_held", size, Breaker::max_held)
    })
}

pub(super) fn set_breaker(policy: Policy, switch: Switch<Breaker>) -> Policy {
    let old = policy.0.limits.breaker.clone().unwrap_or_default();
    policy.breaker(switch.map(|changes| changes.apply(old)))
}

pub(super) fn read_pacing(field: Field) -> Result<Switch<Pacing>> {
    switch_or_table(field, |keys| {
        keys.key("at_most", rates, |pacing, rates| {
            set_rates(pacing, Unit::Attempts, rates)
        })?;
        keys.key("cost_at_most", rates, |pacing, rates| {
            set_rates(pacing, Unit::Cost, rates)
        })?;
        let most = |field: Field| field.number(1..=usize::MAX);
        keys.key("max_in_flight", most, Pacing::max_in_flight)?;
        keys.key("max_wait", Field::duration, Pacing::max_wait)?;
        #[cfg(feature = "redis")]
        keys.key("fleet", |field| field.or_off(fleet), Pacing::fleet)?;
        keys.key("max_queued", size, Pacing::max_queued)
    })
}

#[cfg(feature = "redis")]
fn fleet(field: Field) -> Result<Fleet> {
    let refused = field.error("is refused");
    field.table(|table| {
        let (url, name) = (
            table.get("url", Field::string)?,
            table.get("name", Field::string)?,
        );
        table.refuse_unknown_keys()?;
        let missing = |key| table.error(key, "is missing");
        Fleet::redis(url.ok_or(missing("url"))?, name.ok_or(missing("name"))?)
            .map_err(|error| format!("{refused}: {error}"))
    })
}

fn set_rates(pacing: Pacing, unit: Unit, rates: Vec<(u32, Duration)>) -> Pacing {
    let add = |pacing: Pacing, (most, period)| pacing.with_rate(unit, most, period);
    rates.into_iter().fold(pacing.without_rates(unit), add)
}

pub(super) fn set_pacing(policy: Policy, switch: Switch<Pacing>) -> Policy {
    let old = policy.0.limits.pacing.clone().unwrap_or_default();
    policy.pacing(switch.map(|changes| changes.apply(old)))
}

fn count(field: Field) -> Result<u32> {
    field.number(1..=u32::MAX)
}

fn size(field: Field) -> Result<usize> {
    field.number(0..=usize::MAX)
}

/// Reads one rate, or a list of them.
fn rates(field: Field) -> Result<Vec<(u32, Duration)>> {
    let one = count_in_a_period(field.clone()).map(|rate| vec![rate]);
    one.or_else(|error| {
        let rates = field.list(count_in_a_period).ok();
        rates.filter(|rates| !rates.is_empty()).ok_or(error)
    })
}

/// Reads "100/60s", "100/min", "100 per minute" or `[100, "60s"]`.
fn count_in_a_period(field: Field) -> Result<(u32, Duration)> {
    let error = field.error(r#"must be a count over a period, such as "100/60s" or "5/s""#);
    let text = match field.text() {
        Ok(text) => text.to_ascii_lowercase().replace(" per ", "/"),
        Err(_) => field
            .list(Field::string)
            .map_or(String::new(), |parts| parts.join("/")),
    };
    let read = |(attempts, period): (&str, &str)| {
        let (attempts, period) = (attempts.replace(['_', ','], ""), period.trim());
        let one = period.starts_with(char::is_alphabetic).then_some("1");
        let period = Value::Text(format!("{}{period}", one.unwrap_or_default()));
        let attempts = attempts.trim().parse().ok().filter(|count| *count > 0);
        attempts.zip(Field::root(period).timeout().ok())
    };
    text.split_once('/').and_then(read).ok_or(error)
}

/// Reads a list of origins, or a table that has one.
pub(super) fn read_endpoints(field: Field) -> Result<Option<EndpointsConfig>> {
    let origins = |field: Field| field.list(Field::string);
    let refused = field.error("is refused");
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
                share_credentials: table.get("share_credentials", Field::flag)? == Some(true),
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
    let margin = |field: Field| {
        let error = field.error(r#"must be a share such as 0.15 or "15%""#);
        field.fraction().ok_or(error)
    };
    let switch = switch_or_table(field, |keys| {
        keys.key("failures", count, Ejection::failures)?;
        keys.key("probe_interval", probe_interval, |it, (first, max)| {
            it.probe_interval(first, max)
        })?;
        keys.key("outlier_failures", count, Ejection::outlier_failures)?;
        let factor = |field: Field| field.number(1.0..=1_000.0);
        keys.key("outlier_factor", factor, Ejection::outlier_factor)?;
        keys.key("outlier_margin", margin, Ejection::outlier_margin)
    })?;
    Ok(switch.map(|changes| changes.apply(Ejection::new())))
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
                let rule = "`resolve` cannot be set beside `primary`";
                return Err(EndpointError::new(rule.into()));
            }
            return Endpoints::unresolved(origin, crate::shared::system_lookup);
        }
        Endpoints::new(&self.primary)
    }

    fn build(&self) -> std::result::Result<Endpoints, EndpointError> {
        let mut endpoints = self.primary()?.share_credentials(self.share_credentials);
        endpoints = endpoints.ejection(self.ejection.unwrap_or(Some(Ejection::new())));
        if !self.fallback.is_empty() {
            endpoints = endpoints.fallback(&self.fallback)?;
        }
        (self.named.iter()).try_fold(endpoints, |endpoints, name| endpoints.named(name))
    }
}

/// A table of settings, or just on or off.
fn switch_or_table<T: Default + 'static, V>(
    field: Field,
    read: impl Fn(&mut Reader<'_, T>) -> Result<V>,
) -> Result<Switch<T>> {
    if field.text().is_err() {
        return field.table(|table| {
            let mut keys = Reader::new(table);
            read(&mut keys).map(|_| Some(keys.changes))
        });
    }
    let error = field.error("must be a table, true or false");
    Ok(field.flag().or(Err(error))?.then(Changes::default))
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
