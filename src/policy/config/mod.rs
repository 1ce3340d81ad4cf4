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

use self::changes::{Changes, Reader};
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
        shared_state(&mut reader)?;
        reporting(&mut reader)?;
        // Last, since a route's backoff starts from the policy's.
        let routes = |field: Field| field.list(|route| route.table(RouteConfig::read));
        reader.key("routes", routes, route::replace)?;
        Ok(Self(reader.changes))
    }
}

fn safety(reader: &mut Reader<'_, Policy>) -> Result<()> {
    let statuses = |field: Field| field.list(Field::status);
    reader.key("retry_unsent", Field::flag, Policy::retry_unsent)?;
    reader.key(
        "not_applied_statuses",
        statuses,
        Policy::not_applied_statuses,
    )?;
    reader.key("transient_statuses", statuses, Policy::transient_statuses)?;
    let is_read_only = reader.key("read_only", Field::flag, set_read_only)?;
    let methods = reader.key(
        "idempotent_methods",
        Field::methods,
        Policy::idempotent_methods,
    )?;
    if is_read_only == Some(true) && methods.is_some() {
        return Err(reader
            .table
            .error("read_only", "cannot be true beside `idempotent_methods`"));
    }
    reader.key("key_headers", Field::header_names, Policy::key_headers)?;
    reader.key("generate_keys", Field::flag, Policy::generate_keys)?;
    reader.key("quote_keys", Field::flag, Policy::quote_keys)?;
    reader.key("replay_limit", Field::bytes, Policy::replay_limit)?;
    reader.key(
        "total_replay_limit",
        Field::bytes,
        Policy::total_replay_limit,
    )?;
    reader.key(
        "grpc_methods",
        |field| field.table(grpc_methods),
        Policy::grpc_methods,
    )?;
    #[cfg(feature = "grpc-config")]
    reader.key("grpc", service_config, |policy, json| {
        // Read afresh, so that policies do not share a throttle.
        json.parse().into_iter().fold(policy, Policy::grpc)
    })?;
    Ok(())
}

fn shared_state(reader: &mut Reader<'_, Policy>) -> Result<()> {
    reader.key("budget", limits::read_budget, limits::set_budget)?;
    reader.key("breaker", limits::read_breaker, limits::set_breaker)?;
    reader.key("pacing", limits::read_pacing, limits::set_pacing)?;
    reader.key("endpoints", limits::read_endpoints, limits::set_endpoints)?;
    reader.key(
        "health_check_timeout",
        Field::timeout,
        Policy::health_check_timeout,
    )?;
    reader.key("shared_pause", Field::flag, Policy::shared_pause)?;
    reader.key("mark_exhausted", Field::flag, Policy::mark_exhausted)?;
    reader.key(
        "deadline_header",
        Field::header_name,
        Policy::deadline_header,
    )?;
    reader.key("ready_in_call", Field::flag, Policy::ready_in_call)?;
    reader.key("seed", |field| field.number(0..=u64::MAX), Policy::seed)?;
    Ok(())
}

fn reporting(reader: &mut Reader<'_, Policy>) -> Result<()> {
    reader.key("attempt_spans", Field::flag, Policy::attempt_spans)?;
    reader.key("hide_paths", Field::flag, Policy::hide_paths)?;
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
    let mut names = |key| {
        table
            .get(key, |field| field.list(Field::string))
            .map(Option::unwrap_or_default)
    };
    Ok(GrpcMethods::new()
        .no_side_effects(names("no_side_effects")?)
        .idempotent(names("idempotent")?)
        .single_message(names("single_message")?))
}

#[cfg(feature = "grpc-config")]
fn service_config(field: Field) -> Result<String> {
    match super::ServiceConfig::from_json(field.text()?) {
        Ok(_) => field.string(),
        Err(error) => Err(field.error(format_args!("is refused: {error}"))),
    }
}
