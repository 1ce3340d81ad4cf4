//! A policy's settings from a file or the environment.

mod field;
mod limits;
mod path;
mod route;
mod schedule;
mod value;

use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeSeed, Error};
use serde::{Deserialize, Deserializer};

use self::field::{Field, Result, Table};
use self::route::RouteConfig;
use self::schedule::ScheduleConfig;
use self::value::AtDepth;
use super::{GrpcMethods, Policy, Preset};
use crate::classify::Methods;

const PRESETS: [(&str, Preset); 7] = [
    ("mesh", Preset::Mesh),
    ("github", Preset::GitHub),
    ("stripe", Preset::Stripe),
    ("openai", Preset::OpenAi),
    ("anthropic", Preset::Anthropic),
    ("s3", Preset::S3),
    ("kubernetes", Preset::Kubernetes),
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
pub struct PolicyConfig {
    /// In the order in which they apply. They hold only checked data, so none can fail.
    changes: Vec<Change>,
}

type Change = Arc<dyn Fn(Policy) -> Policy + Send + Sync>;

/// Turns the keys of the top table into changes.
struct Reader<'a> {
    table: &'a mut Table,
    config: PolicyConfig,
}

impl PolicyConfig {
    pub(super) fn apply(&self, policy: Policy) -> Policy {
        self.changes
            .iter()
            .fold(policy, |policy, change| change(policy))
    }

    fn read(table: &mut Table) -> Result<Self> {
        let mut reader = Reader {
            table,
            config: Self::default(),
        };
        reader.key(
            "preset",
            |field| field.choice(&PRESETS),
            |policy, preset| preset.apply(policy),
        )?;
        let schedule = ScheduleConfig::read(reader.table)?;
        reader.change(schedule, |policy, schedule| schedule.apply(policy));
        reader.safety()?;
        reader.shared_state()?;
        reader.reporting()?;
        // Last, since a route's backoff starts from the policy's.
        let routes = |field: Field| field.list(|route| route.table(RouteConfig::read));
        reader.key("routes", routes, route::replace)?;
        Ok(reader.config)
    }
}

impl Reader<'_> {
    fn safety(&mut self) -> Result<()> {
        let statuses = |field: Field| field.list(Field::status);
        self.key("retry_unsent", Field::flag, Policy::retry_unsent)?;
        self.key(
            "not_applied_statuses",
            statuses,
            Policy::not_applied_statuses,
        )?;
        self.key("transient_statuses", statuses, Policy::transient_statuses)?;
        let is_read_only = self.key("read_only", Field::flag, set_read_only)?;
        let methods = self.key(
            "idempotent_methods",
            Field::methods,
            Policy::idempotent_methods,
        )?;
        if is_read_only == Some(true) && methods.is_some() {
            return Err(self
                .table
                .error("read_only", "cannot be true beside `idempotent_methods`"));
        }
        self.key("key_headers", Field::header_names, Policy::key_headers)?;
        self.key("generate_keys", Field::flag, Policy::generate_keys)?;
        self.key("quote_keys", Field::flag, Policy::quote_keys)?;
        self.key("replay_limit", Field::bytes, Policy::replay_limit)?;
        self.key(
            "total_replay_limit",
            Field::bytes,
            Policy::total_replay_limit,
        )?;
        self.key(
            "grpc_methods",
            |field| field.table(grpc_methods),
            Policy::grpc_methods,
        )?;
        #[cfg(feature = "grpc-config")]
        self.key("grpc", service_config, |policy, json| {
            // Read afresh, so that policies do not share a throttle.
            json.parse().into_iter().fold(policy, Policy::grpc)
        })?;
        Ok(())
    }

    fn shared_state(&mut self) -> Result<()> {
        self.key("budget", limits::read_budget, limits::set_budget)?;
        self.key("breaker", limits::read_breaker, limits::set_breaker)?;
        self.key("pacing", limits::read_pacing, limits::set_pacing)?;
        self.key("endpoints", limits::read_endpoints, limits::set_endpoints)?;
        self.key(
            "health_check_timeout",
            Field::timeout,
            Policy::health_check_timeout,
        )?;
        self.key("shared_pause", Field::flag, Policy::shared_pause)?;
        self.key("mark_exhausted", Field::flag, Policy::mark_exhausted)?;
        self.key(
            "deadline_header",
            Field::header_name,
            Policy::deadline_header,
        )?;
        self.key("ready_in_call", Field::flag, Policy::ready_in_call)?;
        self.key("seed", |field| field.number(0..=u64::MAX), Policy::seed)?;
        Ok(())
    }

    fn reporting(&mut self) -> Result<()> {
        self.key("attempt_spans", Field::flag, Policy::attempt_spans)?;
        self.key("hide_paths", Field::flag, Policy::hide_paths)?;
        #[cfg(feature = "metrics-0_25")]
        self.key("metrics", Field::string, |policy, client| {
            policy.metrics(&client)
        })?;
        Ok(())
    }

    /// Reads a key, and if it is there, adds the change that `set` makes with its value.
    fn key<T: Clone + Send + Sync + 'static>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(Field) -> Result<T>,
        set: fn(Policy, T) -> Policy,
    ) -> Result<Option<T>> {
        let value = self.table.get(name, read)?;
        Ok(value.inspect(|value| self.change(value.clone(), set)))
    }

    fn change<T: Clone + Send + Sync + 'static>(&mut self, value: T, set: fn(Policy, T) -> Policy) {
        self.config
            .changes
            .push(Arc::new(move |policy| set(policy, value.clone())));
    }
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
            .field(&self.apply(Policy::new()))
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
