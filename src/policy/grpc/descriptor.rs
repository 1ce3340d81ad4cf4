//! Reads the methods of a `FileDescriptorSet`.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::fmt;

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::method_options::IdempotencyLevel;

use super::MethodKind;

const MAX_BYTES: usize = 64 << 20;

/// Why a `FileDescriptorSet` could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescriptorError(String);

impl fmt::Display for DescriptorError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid FileDescriptorSet: {}", self.0)
    }
}

impl StdError for DescriptorError {}

pub(super) fn read(encoded: &[u8]) -> Result<HashMap<String, MethodKind>, DescriptorError> {
    if encoded.len() > MAX_BYTES {
        return Err(DescriptorError("it is larger than 64 MiB".into()));
    }
    let set =
        FileDescriptorSet::decode(encoded).map_err(|error| DescriptorError(error.to_string()))?;
    let mut methods = HashMap::<_, MethodKind>::new();
    for file in &set.file {
        let dot = if file.package().is_empty() { "" } else { "." };
        for service in &file.service {
            for method in &service.method {
                let level = method
                    .options
                    .as_ref()
                    .map(|options| options.idempotency_level());
                let kind = MethodKind {
                    is_idempotent: level == Some(IdempotencyLevel::Idempotent),
                    has_no_side_effects: level == Some(IdempotencyLevel::NoSideEffects),
                    takes_single_message: !method.client_streaming(),
                };
                let (package, service) = (file.package(), service.name());
                let name = format!("{package}{dot}{service}/{}", method.name());
                // Sets may be joined. If two define a method differently, only what both say holds.
                let known = methods.entry(name).or_insert(kind);
                known.is_idempotent &= kind.is_idempotent;
                known.has_no_side_effects &= kind.has_no_side_effects;
                known.takes_single_message &= kind.takes_single_message;
            }
        }
    }
    if methods.is_empty() {
        return Err(DescriptorError("it defines no method".into()));
    }
    Ok(methods)
}
