//! A JSON value that knows its path, and reads itself as proto3's JSON mapping allows.

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use serde_json::Value;

use crate::classify::{SECOND, decimal};

pub(super) struct Field<'a> {
    path: String,
    value: &'a Value,
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self {
            path: String::new(),
            value,
        }
    }

    pub(super) fn breaks(&self, rule: impl Into<String>) -> ConfigError {
        ConfigError {
            field: self.path.clone(),
            rule: rule.into(),
        }
    }

    /// The member `name` in any letter case, with or without underscores. `null` is absent.
    pub(super) fn optional(&self, name: &str) -> Result<Option<Self>> {
        let members = self
            .value
            .as_object()
            .ok_or_else(|| self.breaks("must be an object"))?;
        let is_it = |key: &str| key.replace('_', "").eq_ignore_ascii_case(name);
        let mut found = members
            .iter()
            .filter(|(key, value)| is_it(key) && !value.is_null());
        match (
            found.next().map(|(_, value)| self.member(name, value)),
            found.next(),
        ) {
            (Some(field), Some(_)) => Err(field.breaks("must not be given in two spellings")),
            (field, _) => Ok(field),
        }
    }

    pub(super) fn required(&self, name: &str) -> Result<Self> {
        self.optional(name)?
            .ok_or_else(|| self.member(name, &Value::Null).breaks("is required"))
    }

    /// The items of the member `name`, or none if it is absent.
    pub(super) fn list(&self, name: &str) -> Result<Vec<Self>> {
        self.optional(name)?
            .map_or(Ok(Vec::new()), |list| list.items())
    }

    pub(super) fn items(&self) -> Result<Vec<Self>> {
        let items = self
            .value
            .as_array()
            .ok_or_else(|| self.breaks("must be an array"))?;
        let item = |(index, value)| Self {
            path: format!("{}[{index}]", self.path),
            value,
        };
        Ok(items.iter().enumerate().map(item).collect())
    }

    pub(super) fn text(&self) -> Result<&'a str> {
        self.value
            .as_str()
            .ok_or_else(|| self.breaks("must be a string"))
    }

    pub(super) fn is_true(&self) -> bool {
        self.value == true
            || self
                .text()
                .is_ok_and(|text| text.eq_ignore_ascii_case("true"))
    }

    pub(super) fn number(&self, rule: &str, is_valid: impl Fn(f64) -> bool) -> Result<f64> {
        let number = self
            .value
            .as_f64()
            .or_else(|| self.value.as_str()?.parse().ok());
        let number = number.filter(|number| number.is_finite() && is_valid(*number));
        number.ok_or_else(|| self.breaks(format!("must be a number {rule}")))
    }

    pub(super) fn duration(&self) -> Result<Duration> {
        let seconds = self.value.as_str().and_then(|text| text.strip_suffix('s'));
        let rule = "must be a duration in seconds that is not negative, such as \"0.1s\"";
        seconds
            .and_then(|seconds| decimal(seconds, SECOND))
            .ok_or_else(|| self.breaks(rule))
    }

    pub(super) fn optional_duration(&self, name: &str) -> Result<Option<Duration>> {
        self.optional(name)?.map(|it| it.duration()).transpose()
    }

    fn member(&self, name: &str, value: &'a Value) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            path: format!("{}{dot}{name}", self.path),
            value,
        }
    }
}

/// Why a service config is invalid. The message names the field and the rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub(super) field: String,
    pub(super) rule: String,
}

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

impl ConfigError {
    /// The path of the field, such as `methodConfig[0].retryPolicy.maxAttempts`. Empty if the
    /// fault is the whole document's.
    pub fn field(&self) -> &str {
        &self.field
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = Some(&*self.field).filter(|it| !it.is_empty());
        let field = field.unwrap_or("the document");
        write!(f, "invalid gRPC service config: {field} {}", self.rule)
    }
}

impl StdError for ConfigError {}
