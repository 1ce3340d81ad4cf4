//! Reads a service config.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use super::field::{ConfigError, Field, Result};
use super::{GrpcConfig, MethodConfig, MethodPolicy};
use crate::classify::grpc::code::NAMES;
use crate::policy::{Backoff, Jitter};
use crate::shared::{TOKEN, Throttle};

const MAX_BYTES: usize = 1 << 20;

/// gRFC A6 has clients treat more as this many.
const MAX_ATTEMPTS: f64 = 5.0;

/// The retry settings of a gRPC service config, for [`Policy::grpc`](crate::Policy::grpc).
///
/// It holds each method's `retryPolicy` or `hedgingPolicy`, its `timeout` and `waitForReady`, and
/// `retryThrottling`. Clones share the throttle's counts.
///
/// ```
/// use tower_safe_retry::Policy;
/// use tower_safe_retry::grpc::ServiceConfig;
///
/// let config = ServiceConfig::from_json(
///     r#"{"methodConfig": [{
///         "name": [{"service": "shop.Catalog"}],
///         "timeout": "10s",
///         "retryPolicy": {
///             "maxAttempts": 4,
///             "initialBackoff": "0.1s",
///             "maxBackoff": "1s",
///             "backoffMultiplier": 2,
///             "retryableStatusCodes": ["UNAVAILABLE"]
///         }
///     }]}"#,
/// )?;
/// let policy = Policy::new().grpc(config);
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceConfig(Arc<GrpcConfig>);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Strict,
    Lenient,
}

impl ServiceConfig {
    /// Reads a config of up to 1 MiB.
    ///
    /// A byte-order mark and unknown fields are ignored. Keys may be spelled `maxAttempts`,
    /// `MaxAttempts` or `max_attempts`, and numbers may be quoted. A `timeout` of zero is none.
    ///
    /// # Errors
    ///
    /// If the text is too long, is not JSON, or breaks a rule of gRFC A6.
    pub fn from_json(json: &str) -> std::result::Result<Self, ConfigError> {
        Self::read(json, Mode::Strict)
    }

    /// Like [`from_json`](Self::from_json), but a policy may lack `maxAttempts`, as many of Google's
    /// own configs do. [`Policy::max_attempts`](crate::Policy::max_attempts) then applies.
    ///
    /// # Errors
    ///
    /// If the text is too long, is not JSON, or breaks any other rule of gRFC A6.
    pub fn from_json_lenient(json: &str) -> std::result::Result<Self, ConfigError> {
        Self::read(json, Mode::Lenient)
    }

    fn read(json: &str, mode: Mode) -> Result<Self> {
        let whole = |rule| ConfigError {
            field: String::new(),
            rule,
        };
        if json.len() > MAX_BYTES {
            return Err(whole("must not be larger than 1 MiB".into()));
        }
        let value = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| whole(format!("must be JSON: {error}")))?;
        let root = Field::root(&value);
        let throttling = root.optional("retryThrottling")?;
        let throttle = throttling.as_ref().map(throttle).transpose()?;
        Ok(Self(Arc::new(GrpcConfig {
            methods: methods(&root, mode)?,
            throttle: throttle.map(Arc::new),
        })))
    }

    pub(crate) fn into_inner(self) -> Arc<GrpcConfig> {
        self.0
    }
}

/// The same as [`ServiceConfig::from_json`].
impl FromStr for ServiceConfig {
    type Err = ConfigError;

    fn from_str(json: &str) -> Result<Self> {
        Self::from_json(json)
    }
}

fn methods(root: &Field<'_>, mode: Mode) -> Result<HashMap<String, Arc<MethodConfig>>> {
    let mut methods = HashMap::new();
    for config in root.list("methodConfig")? {
        let rule = Arc::new(method_config(&config, mode)?);
        for name in config.list("name")? {
            let part = |key| name.optional(key)?.map_or(Ok(""), |part| part.text());
            let key = match (part("service")?, part("method")?) {
                (service, "") => service.to_owned(),
                ("", _) => return Err(name.breaks("must have a service if it has a method")),
                (service, method) => format!("{service}/{method}"),
            };
            if methods.insert(key, rule.clone()).is_some() {
                return Err(name.breaks("must not be listed twice"));
            }
        }
    }
    Ok(methods)
}

fn method_config(config: &Field<'_>, mode: Mode) -> Result<MethodConfig> {
    let retry = config.optional("retryPolicy")?;
    let policy = match (retry, config.optional("hedgingPolicy")?) {
        (Some(_), Some(_)) => {
            return Err(config.breaks("must not have both retryPolicy and hedgingPolicy"));
        }
        (Some(policy), None) => Some(retry_policy(&policy, mode)?),
        (None, Some(policy)) => Some(hedging_policy(&policy, mode)?),
        (None, None) => None,
    };
    let timeout = config.optional_duration("timeout")?;
    // Anything but `true` is off, and no error.
    let wait_for_ready = config
        .optional("waitForReady")
        .is_ok_and(|field| field.is_some_and(|field| field.is_true()));
    Ok(MethodConfig {
        wait_for_ready,
        timeout: timeout.filter(|timeout| !timeout.is_zero()),
        policy,
    })
}

fn retry_policy(policy: &Field<'_>, mode: Mode) -> Result<MethodPolicy> {
    let positive = |key| {
        let field = policy.required(key)?;
        let span = Some(field.duration()?).filter(|span| !span.is_zero());
        span.ok_or_else(|| field.breaks("must be above 0"))
    };
    let max_attempts = max_attempts(policy, mode)?;
    let backoff = Backoff::exponential(positive("initialBackoff")?, positive("maxBackoff")?);
    let factor = policy.required("backoffMultiplier")?;
    let backoff = backoff.factor(factor.number("above 0", |factor| factor > 0.0)?);
    let listed = policy.required("retryableStatusCodes")?;
    let codes = listed.items()?;
    if codes.is_empty() {
        return Err(listed.breaks("must not be empty"));
    }
    Ok(MethodPolicy {
        max_attempts,
        backoff: Some(backoff.jitter(Jitter::Fraction(0.2))),
        hedging_delay: None,
        codes: codes.iter().map(code).collect::<Result<_>>()?,
    })
}

fn hedging_policy(policy: &Field<'_>, mode: Mode) -> Result<MethodPolicy> {
    let delay = policy.optional_duration("hedgingDelay")?;
    let codes = policy.list("nonFatalStatusCodes")?;
    Ok(MethodPolicy {
        max_attempts: max_attempts(policy, mode)?,
        backoff: None,
        hedging_delay: Some(delay.unwrap_or_default()),
        codes: codes.iter().map(code).collect::<Result<_>>()?,
    })
}

fn max_attempts(policy: &Field<'_>, mode: Mode) -> Result<Option<u32>> {
    if mode == Mode::Lenient && policy.optional("maxAttempts")?.is_none() {
        return Ok(None);
    }
    let is_valid = |count: f64| count > 1.0 && count.fract() == 0.0;
    let count = policy
        .required("maxAttempts")?
        .number("that is whole and above 1", is_valid)?;
    Ok(Some(count.min(MAX_ATTEMPTS) as u32))
}

fn code(field: &Field<'_>) -> Result<u8> {
    let name = field.text().unwrap_or_default();
    let number = field.number("", |_| true).ok();
    let is_it = |(code, known): &(u8, &str)| {
        known.eq_ignore_ascii_case(name) || number == Some((*code).into())
    };
    let found = (0..).zip(NAMES).find(is_it).map(|(code, _)| code);
    found.ok_or_else(|| field.breaks("must be a status code's name, or its number from 0 to 16"))
}

fn throttle(config: &Field<'_>) -> Result<Throttle> {
    // The nudge keeps 0.29, which is a hair less as a float, from being cut to 0.289.
    let thousandths = |tokens: f64| (tokens * f64::from(TOKEN) + 1e-6) as u32;
    let is_positive = |tokens| thousandths(tokens) > 0;
    let is_valid = |max| is_positive(max) && max <= 1e3;
    let max = (config.required("maxTokens")?).number("above 0 and at most 1000", is_valid)?;
    let ratio = config.required("tokenRatio")?;
    let ratio = ratio.number("above 0 when cut to three decimals", is_positive)?;
    Ok(Throttle::new(thousandths(max), thousandths(ratio)))
}
