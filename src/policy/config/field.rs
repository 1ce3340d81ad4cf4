//! Reads one key of a config as the type that it needs, or says which rule it breaks.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use http::{HeaderName, Method, StatusCode};

use super::value::{Value, normalize};

/// The error is a message with the key and the rule.
pub(super) type Result<T> = std::result::Result<T, String>;

const ON: [&str; 4] = ["true", "on", "yes", "1"];
const OFF: [&str; 4] = ["false", "off", "no", "0"];
/// Further words that people write for "no header".
const NOTHING: [&str; 5] = ["none", "null", "nil", "disabled", "-"];

const BYTE_UNITS: [(&str, f64); 8] = [
    ("kib", 1_024.0),
    ("mib", 1_048_576.0),
    ("gib", 1_073_741_824.0),
    ("kb", 1e3),
    ("mb", 1e6),
    ("gb", 1e9),
    ("b", 1.0),
    ("", 1.0),
];

/// A value, and the path of its key.
#[derive(Clone)]
pub(super) struct Field {
    key: String,
    value: Value,
}

/// The entries of a table that have not been read yet.
pub(super) struct Table {
    key: String,
    entries: Vec<(String, Value)>,
    known: Vec<&'static str>,
}

impl Field {
    pub(super) fn root(value: Value) -> Self {
        Self {
            key: String::new(),
            value,
        }
    }

    pub(super) fn error(&self, rule: impl Display) -> String {
        error(&self.key, rule)
    }

    /// Whether this is a table, and not one that stands for a list.
    pub(super) fn has_named_keys(&self) -> bool {
        matches!(&self.value, Value::Table(entries) if entries.iter().any(|(key, _)| key.parse::<u32>().is_err()))
    }

    pub(super) fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) if !text.trim().is_empty() => Ok(text.trim()),
            Value::Null | Value::Text(_) => Err(self.error("has no value")),
            _ => Err(self.error("must be a single value")),
        }
    }

    /// The value of a name among `choices`.
    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let name = normalize(self.text()?);
        let found = choices.iter().find(|(other, _)| *other == name);
        found.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.error(format_args!("must be one of {}", names.join(", ")))
        })
    }

    pub(super) fn flag(self) -> Result<bool> {
        match &*normalize(self.text()?) {
            word if ON.contains(&word) => Ok(true),
            word if OFF.contains(&word) => Ok(false),
            _ => Err(self.error("must be true or false")),
        }
    }

    /// `None` for "off", which YAML 1.1 reads as false.
    pub(super) fn or_off<T>(self, read: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        let is_off = matches!(self.text().map(normalize).as_deref(), Ok("off" | "false"));
        (!is_off).then(|| read(self)).transpose()
    }

    pub(super) fn number<T: FromStr + PartialOrd + Display>(
        &self,
        range: RangeInclusive<T>,
    ) -> Result<T> {
        let (number, has_fractions) = (self.text()?.parse().ok(), "0.5".parse::<T>().is_ok());
        let kind = if has_fractions { "" } else { "whole " };
        let (least, most) = (range.start(), range.end());
        let number = number.filter(|number| range.contains(number));
        number.ok_or_else(|| self.error(format!("must be a {kind}number from {least} to {most}")))
    }

    /// A share such as 0.2 or "20%".
    pub(super) fn fraction(&self) -> Option<f64> {
        let text = self.text().ok()?;
        let share = match text.strip_suffix('%') {
            Some(percent) => percent.trim().parse::<f64>().ok()? / 100.0,
            None => text.parse().ok()?,
        };
        (0.0..=1.0).contains(&share).then_some(share)
    }

    pub(super) fn duration(self) -> Result<Duration> {
        // In capitals, "1M" would be a month.
        let text = self.text()?.to_ascii_lowercase();
        // humantime can panic when it adds the terms up, so it gets one at a time.
        let mut terms =
            (text.as_bytes()).chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
        let add = |sum: Duration, term| {
            sum.checked_add(humantime::parse_duration(str::from_utf8(term).ok()?).ok()?)
        };
        let duration =
            (terms.try_fold(Duration::ZERO, add)).filter(|_| text.ends_with(char::is_alphabetic));
        duration.ok_or_else(|| {
            self.error(r#"must be a duration with a unit, such as "250ms" or "1m 30s""#)
        })
    }

    /// A duration of more than zero.
    pub(super) fn timeout(self) -> Result<Duration> {
        let zero = self.error(r#"must be more than zero; "off" turns a limit off"#);
        Some(self.duration()?)
            .filter(|span| !span.is_zero())
            .ok_or(zero)
    }

    pub(super) fn bytes(self) -> Result<usize> {
        let text = self.text()?.to_ascii_lowercase();
        let in_unit = |(name, size): &(&str, f64)| {
            Some(text.strip_suffix(name)?.trim().parse::<f64>().ok()? * size)
        };
        let bytes = BYTE_UNITS.iter().find_map(in_unit);
        let bytes = bytes.filter(|bytes| (0.0..=usize::MAX as f64).contains(bytes));
        let rule = r#"must be a number of bytes, or a size such as "512KiB""#;
        bytes
            .map(|bytes| bytes as usize)
            .ok_or_else(|| self.error(rule))
    }

    pub(super) fn status(self) -> Result<StatusCode> {
        StatusCode::from_u16(self.number(400..=599)?).map_err(|error| self.error(error))
    }

    pub(super) fn methods(self) -> Result<Vec<Method>> {
        self.tokens("must be an HTTP method, such as POST", |word| {
            (word != "*").then(|| word.to_ascii_uppercase().parse().ok())?
        })
    }

    /// A list of header names, which is empty if it says "off".
    pub(super) fn header_names(self) -> Result<Vec<HeaderName>> {
        let misread = self.error("must name a header, so a value such as true counts as off");
        let mut names: Vec<HeaderName> =
            self.tokens("must be the name of a header", |word| word.parse().ok())?;
        if names.iter().any(|name| ON.contains(&name.as_str())) {
            warn(misread);
        }
        names.retain(|name| !ON.contains(&name.as_str()) && !is_no_header(name));
        Ok(names)
    }

    /// `None` for "off".
    pub(super) fn header_name(self) -> Result<Option<HeaderName>> {
        match self.text()?.parse() {
            Ok(name) => Ok(Some(name).filter(|name| !is_no_header(name))),
            Err(_) => Err(self.error("must be the name of a header")),
        }
    }

    /// A list of methods or header names. HTTP allows `|` inside those, but people mean it as "or".
    fn tokens<T>(self, rule: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let lists = self.list(|item| {
            let words = item.text()?.split('|').map(str::trim);
            let tokens = words.filter(|word| !word.is_empty()).map(&parse);
            tokens
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| item.error(rule))
        })?;
        Ok(lists.into_iter().flatten().collect())
    }

    pub(super) fn string(self) -> Result<String> {
        self.text().map(str::to_owned)
    }

    /// Environment variables give a list as text with commas or spaces, or as a table whose keys are numbers.
    pub(super) fn list<T>(self, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = match self.value {
            Value::Null => Vec::new(),
            Value::List(items) => items,
            Value::Text(text) => {
                let bracketed = text
                    .trim()
                    .strip_prefix('[')
                    .and_then(|text| text.strip_suffix(']'));
                let words = bracketed
                    .unwrap_or(&text)
                    .split(|c: char| c == ',' || c.is_whitespace());
                let words = words
                    .map(|word| word.trim_matches(['"', '\'']))
                    .filter(|word| !word.is_empty());
                words.map(|word| Value::Text(word.to_owned())).collect()
            }
            Value::Table(entries) => {
                let numbered = entries
                    .into_iter()
                    .map(|(key, value)| Some((key.parse::<u32>().ok()?, value)));
                let mut numbered: Vec<_> = numbered
                    .collect::<Option<_>>()
                    .ok_or_else(|| error(&self.key, "must be a list"))?;
                let remark =
                    "is given by number, so it replaces a list from any other source as a whole";
                warn(error(&self.key, remark));
                numbered.sort_by_key(|(number, _)| *number);
                numbered.into_iter().map(|(_, value)| value).collect()
            }
        };
        let item = |(index, value)| {
            let key = format!("{}[{index}]", self.key);
            read(Self { key, value })
        };
        items.into_iter().enumerate().map(item).collect()
    }

    /// Reads a table, and refuses it if `read` has not asked for one of its keys.
    pub(super) fn table<T>(self, read: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
        let entries = match self.value {
            Value::Null => Vec::new(),
            Value::Table(entries) => entries,
            _ => return Err(self.error("must be a table")),
        };
        let mut table = Table {
            key: self.key,
            entries,
            known: Vec::new(),
        };
        let value = read(&mut table)?;
        table.refuse_unknown_keys()?;
        Ok(value)
    }
}

impl Table {
    /// `None` if the key is absent.
    pub(super) fn get<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(Field) -> Result<T>,
    ) -> Result<Option<T>> {
        self.known.push(name);
        let key = self.path(name);
        let mut values = self.entries.extract_if(.., |(key, _)| key == name);
        match (values.next(), values.next()) {
            (None, _) => Ok(None),
            (Some((_, value)), None) => read(Field { key, value }).map(Some),
            _ => Err(error(&key, "is given twice")),
        }
    }

    pub(super) fn error(&self, name: &str, rule: &str) -> String {
        error(&self.path(name), rule)
    }

    /// Call this before a missing key is refused, since that may only be misspelt.
    pub(super) fn refuse_unknown_keys(&self) -> Result<()> {
        let Some((key, _)) = self.entries.first() else {
            return Ok(());
        };
        let key: String = key.chars().take(64).flat_map(char::escape_debug).collect();
        let rule = format!("is not one of the keys {}", self.known.join(", "));
        Err(self.error(&key, &rule))
    }

    fn path(&self, name: &str) -> String {
        let dot = if self.key.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.key)
    }
}

/// Logs that a value was loaded with another meaning than its author may expect.
pub(super) fn warn(message: String) {
    tracing::warn!(target: "tower_safe_retry", "in the policy config, {message}");
}

fn is_no_header(name: &HeaderName) -> bool {
    OFF.contains(&name.as_str()) || NOTHING.contains(&name.as_str())
}

fn error(key: &str, rule: impl Display) -> String {
    match key {
        "" => format!("the policy config {rule}"),
        key => format!("`{key}` {rule}"),
    }
}
