//! A policy's settings from a file or the environment.

mod changes;
mod field;
mod limits;
mod path;
mod route;
mod schedule;
mod value;

use std::fmt;

use serde::de::{DeserializeSeed, Error};
use serde::{Deserialize, Deserializer};

use self::changes::{Changes, Reader, setters};
use self::field::{Field, Result, Table};
use self::route::RouteConfig;
use self::schedule::ScheduleConfig;
use self::value::AtDepth;
use super::{GrpcMethods, Policy};
use crate::classify::Methods;
use crate::presets::{ANTHROPIC, Api, ENVOY, GITHUB, KUBERNETES, OPENAI, S3, STRIPE};

const PRESETS: [&Api; 7] = [
    &ENVOY,
    &GITHUB,
    &STRIPE,
    &OPENAI,
    &ANTHROPIC,
    &S3,
    &KUBERNETES,
];

/// The settings of a [`Policy`] that are data, from any format that serde reads.
///
/// An absent key changes nothing. An unknown key or an impossible value is refused, and the error
/// names the key and the rule. The manual lists [the keys](crate::manual::settings#keys).
///
/// ```
/// use tower_safe_retry::{Policy, PolicyConfig, SafeRetryLayer};
///
/// let config: PolicyConfig = toml::from_str(r#"
///     max_attempts = 3
///     attempt_timeout = "2s"
/// "#)?;
/// let layer = SafeRetryLayer::new(Policy::new().with_config(&config));
/// # Ok::<(), toml::de::Error>(())
/// ```
///
/// A list or table has at most 10,000 entries. Letter case matters only in paths and gRPC names.
///
/// # Routes that forbid retries
///
/// If a route with `idempotent = false` missed a request, a write could be repeated. So such a route
/// matches more widely than others:
///
/// | It also matches | Example | Logs a warning |
/// |---|---|---|
/// | any spelling of its path: letter case, escapes, doubled slashes, `.` and `;` parameters | `/pay` covers `//PAY` | no |
/// | every path with a `..` segment, encoded or not. No other prefix matches such a path. | `/a/../pay` | no |
/// | any one segment in place of a placeholder | `/users/:id/` | yes |
/// | all that follows the start of any other pattern | `/a/(b\|c)` counts as `/a` | yes |
/// | every method, if one of its `methods` is unknown | `ALL` | yes |
///
/// # Environment variables
///
/// Every value may be a string. A list may be separated by commas, or be a table whose keys are numbers.
///
/// ```
/// // RETRY_MAX_ATTEMPTS=3 RETRY_BACKOFF__BASE=25ms RETRY_ROUTES__0__METHODS=get,head
/// let variables = config::Environment::with_prefix("RETRY").prefix_separator("_").separator("__");
/// let sources = config::Config::builder().add_source(variables).build().unwrap();
/// let config: tower_safe_retry::PolicyConfig = sources.try_deserialize().unwrap();
/// ```
///
/// The `config` crate does not merge lists. So a single `RETRY_ROUTES__0__…` variable **replaces all routes
/// of the file**, and a warning is logged for any list that is given by number.
#[derive(Clone, Default)]
pub struct PolicyConfig(Changes<Policy>);

/// # Config files
impl Policy {
    /// Applies the keys that `config` has, and leaves all other settings and the hooks as they are.
    pub fn with_config(self, config: &PolicyConfig) -> Self {
        config.0.apply(self)
    }
}

impl PolicyConfig {
    fn read(table: &mut Table) -> Result<Self> {
        let mut reader = Reader::new(table);
        let presets = PRESETS.map(|api| (api.name, api));
        reader.key("preset", |field| field.choice(&presets), Policy::preset)?;
        let schedule = ScheduleConfig::read(reader.table)?;
        reader.change(schedule, |policy, schedule| schedule.apply(policy));
        safety(&mut reader)?;
        others(&mut reader)?;
        // Last, since a route's backoff starts from the policy's.
        let routes = |field: Field| field.list(|route| route.table(RouteConfig::read));
        reader.key("routes", routes, route::replace)?;
        Ok(Self(reader.changes))
    }
}

fn safety(reader: &mut Reader<'_, Policy>) -> Result<()> {
    let is_read_only = reader.key("read_only", Field::flag, set_read_only)?;
    let set_methods = Policy::idempotent_methods;
    let methods = reader.key("idempotent_methods", Field::methods, set_methods)?;
    if is_read_only == Some(true) && methods.is_some() {
        let rule = "cannot be true beside `idempotent_methods`";
        return Err(reader.table.error("read_only", rule));
    }
    setters! { reader, Policy {
        retry_unsent: Field::flag,
        not_applied_statuses: |field| field.list(Field::status),
        transient_statuses: |field| field.list(Field::status),
        key_headers: Field::header_names,
        generate_keys: Field::flag,
        quote_keys: Field::flag,
        replay_limit: Field::bytes,
        total_replay_limit: Field::bytes,
        grpc_methods: |field| field.table(grpc_methods),
    }}
    #[cfg(feature = "grpc-config")]
    reader.key("grpc", service_config, |policy, json| {
        // Read afresh, so that policies do not share a throttle.
        json.parse().into_iter().fold(policy, Policy::grpc)
    })?;
    Ok(())
}

fn others(reader: &mut Reader<'_, Policy>) -> Result<()> {
    reader.key("budget", limits::read_budget, limits::set_budget)?;
    reader.key("breaker", limits::read_breaker, limits::set_breaker)?;
    reader.key("pacing", limits::read_pacing, limits::set_pacing)?;
    reader.key("endpoints", limits::read_endpoints, limits::set_endpoints)?;
    setters! { reader, Policy {
        health_check_timeout: Field::timeout,
        shared_pause: Field::flag,
        mark_exhausted: Field::flag,
        deadline_header: Field::header_name,
        ready_in_call: Field::flag,
        seed: |field| field.number(0..=u64::MAX),
        attempt_spans: Field::flag,
        hide_paths: Field::flag,
    }}
    #[cfg(feature = "metrics-0_25")]
    reader.key("metrics", Field::string, |policy, client| {
        policy.metrics(&client)
    })?;
    Ok(())
}

impl<'de> Deserialize<'de> for PolicyConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let root = Field::root(AtDepth(0).deserialize(deserializer)?);
        root.table(Self::read).map_err(D::Error::custom)
    }
}

impl fmt::Debug for PolicyConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PolicyConfig")
            .field(&self.0.apply(Policy::new()))
            .finish()
    }
}

fn set_read_only(policy: Policy, is_read_only: bool) -> Policy {
    match (is_read_only, &policy.0.idempotency.methods) {
        (true, _) => policy.read_only(),
        (false, Methods::ReadOnly) => {
            policy.with(|settings| settings.idempotency.methods = Methods::Idempotent)
        }
        (false, _) => policy,
    }
}

fn grpc_methods(table: &mut Table) -> Result<GrpcMethods> {
    let mut keys = Reader::new(table);
    setters! { keys, GrpcMethods {
        no_side_effects: |field| field.list(Field::string),
        idempotent: |field| field.list(Field::string),
        single_message: |field| field.list(Field::string),
    }}
    Ok(keys.changes.apply(GrpcMethods::new()))
}

#[cfg(feature = "grpc-config")]
fn service_config(field: Field) -> Result<String> {
    match super::ServiceConfig::from_json(field.text()?) {
        Ok(_) => field.string(),
        Err(error) => Err(field.error(format_args!("is refused: {error}"))),
    }
}
