//! A config as any format gives it, before its keys are known.
//!
//! Every scalar becomes text, since that is all an environment variable can be. So each format is read
//! by the same rules, and an error can name its key.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};

const MAX_DEPTH: u32 = 8;
const MAX_ENTRIES: usize = 10_000;

#[derive(Clone)]
pub(super) enum Value {
    Null,
    Text(String),
    List(Vec<Value>),
    /// Its keys are in lower case, with `_` for `-`.
    Table(Vec<(String, Value)>),
}

/// Reads a value that lies this many levels deep.
#[derive(Clone, Copy)]
pub(super) struct AtDepth(pub(super) u32);

impl<'de> DeserializeSeed<'de> for AtDepth {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.0 > MAX_DEPTH {
            let rule = "the policy config is nested more than 8 levels deep";
            return Err(D::Error::custom(rule));
        }
        deserializer.deserialize_any(self)
    }
}

macro_rules! as_text {
    ($($visit:ident($scalar:ty))*) => {$(
        fn $visit<E>(self, scalar: $scalar) -> Result<Value, E> {
            Ok(Value::Text(scalar.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for AtDepth {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a boolean, a list or a table")
    }

    as_text! { visit_bool(bool) visit_str(&str) visit_f64(f64) }
    as_text! { visit_i64(i64) visit_i128(i128) visit_u64(u64) visit_u128(u128) }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        Self(self.0 + 1).deserialize(deserializer)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(Self(self.0 + 1))? {
            push(&mut list, item)?;
        }
        Ok(Value::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let (mut table, inner) = (Vec::new(), Self(self.0 + 1));
        while let Some((key, value)) = entries.next_entry_seed(inner, inner)? {
            let Value::Text(key) = key else {
                return Err(A::Error::custom("a key of the policy config is not text"));
            };
            push(&mut table, (normalize(&key), value))?;
        }
        Ok(Value::Table(table))
    }
}

/// One spelling of a key or a name.
pub(super) fn normalize(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

fn push<T, E: Error>(entries: &mut Vec<T>, entry: T) -> Result<(), E> {
    if entries.len() == MAX_ENTRIES {
        let rule = "a list or table of the policy config has more than 10,000 entries";
        return Err(E::custom(rule));
    }
    entries.push(entry);
    Ok(())
}
