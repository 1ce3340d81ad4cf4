//! The keys that both the top table and a route have: attempts, backoff, timeouts, waiting and hedging.

use std::time::Duration;

use super::field::{Field, Result, Table};
use crate::policy::{Backoff, Jitter, Overrides, Policy};

#[derive(Clone)]
pub(super) struct ScheduleConfig {
    /// All but the backoff, of which a config may give only a part.
    overrides: Overrides,
    backoff: Option<BackoffConfig>,
}

#[derive(Clone, Copy)]
struct BackoffConfig {
    base: Option<Duration>,
    max: Option<Duration>,
    factor: Option<f64>,
    jitter: Option<Jitter>,
}

impl ScheduleConfig {
    pub(super) fn read(table: &mut Table) -> Result<Self> {
        let timeout = |field: Field| field.or_off(Field::timeout);
        let mut overrides = Overrides::new();
        if let Some(attempts) = table.get("max_attempts", |field| field.number(1..=u32::MAX))? {
            overrides = overrides.max_attempts(attempts);
        }
        if let Some(limit) = table.get("attempt_timeout", timeout)? {
            overrides = overrides.attempt_timeout(limit);
        }
        if let Some(limit) = table.get("total_timeout", timeout)? {
            overrides = overrides.total_timeout(limit);
        }
        if let Some(limit) = table.get("max_retry_after", |field| field.or_off(Field::duration))? {
            overrides = overrides.max_retry_after(limit.unwrap_or(Duration::MAX));
        }
        if let Some(longest) = table.get("wait_for_ready", |field| field.or_off(Field::duration))? {
            overrides = overrides.wait_for_ready(longest);
        }
        let delay = table.get("hedge_after", |field| field.or_off(Field::duration))?;
        overrides = match (
            delay,
            table.get("hedge_at_percentile", |field| field.or_off(percentile))?,
        ) {
            (Some(Some(_)), Some(Some(_))) => {
                return Err(
                    table.error("hedge_after", "cannot be set beside `hedge_at_percentile`")
                );
            }
            (_, Some(Some(percentile))) => overrides.hedge_at_percentile(percentile),
            (None, None) => overrides,
            (delay, _) => overrides.hedge_after(delay.flatten()),
        };
        let backoff = table.get("backoff", |field| field.table(BackoffConfig::read))?;
        Ok(Self { overrides, backoff })
    }

    /// The overrides that these keys stand for, on top of `policy`.
    pub(super) fn overrides(self, policy: &Policy) -> Overrides {
        match self.backoff {
            Some(backoff) => self
                .overrides
                .backoff(backoff.apply(&policy.0.schedule.backoff)),
            None => self.overrides,
        }
    }

    pub(super) fn apply(self, policy: Policy) -> Policy {
        let overrides = self.overrides(&policy);
        policy.with(|settings| overrides.apply(&mut settings.schedule))
    }
}

impl BackoffConfig {
    fn read(table: &mut Table) -> Result<Self> {
        let config = Self {
            base: table.get("base", Field::duration)?,
            max: table.get("max", Field::duration)?,
            factor: table.get("factor", |field| field.number(1.0..=1_000.0))?,
            jitter: table.get("jitter", jitter)?,
        };
        match config.base.zip(config.max) {
            Some((base, max)) if base > max => Err(table.error("base", "must not be above `max`")),
            _ => Ok(config),
        }
    }

    fn apply(self, old: &Backoff) -> Backoff {
        let backoff = match self {
            Self {
                base: None,
                max: None,
                factor: None,
                ..
            } => old.clone(),
            _ => old.with_steps(self.base, self.max, self.factor),
        };
        self.jitter.into_iter().fold(backoff, Backoff::jitter)
    }
}

fn jitter(field: Field) -> Result<Jitter> {
    let names = [
        ("none", Jitter::None),
        ("off", Jitter::None),
        ("false", Jitter::None),
        ("full", Jitter::Full),
        ("upper_half", Jitter::UpperHalf),
        ("upperhalf", Jitter::UpperHalf),
    ];
    let rule = r#"must be none, full, upper_half, a share such as "20%", or a duration to add"#;
    let (error, named) = (field.error(rule), field.choice(&names).ok());
    named
        .or(field.fraction().map(Jitter::Fraction))
        .or(field.duration().ok().map(Jitter::Added))
        .ok_or(error)
}

/// Reads 0.95, 95, "95%" and "p95".
fn percentile(field: Field) -> Result<f64> {
    let percent = field
        .text()?
        .trim_start_matches(['p', 'P'])
        .parse::<f64>()
        .ok();
    let share = field.fraction().or(percent.map(|percent| percent / 100.0));
    let share = share.filter(|share| *share > 0.0 && *share <= 1.0);
    share.ok_or_else(|| field.error("must be a share such as 0.95, or a percentage such as 95"))
}
