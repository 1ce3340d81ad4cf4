//! A call's URI as logs, spans and events show it: without its query, and with no token in its path.

use std::borrow::Cow;

use super::CallSpec;
use crate::types::{UriText, mask_path};

pub(super) enum ShownPath {
    /// So many bytes of the URI's path and query.
    Start(usize),
    Masked(Box<str>),
}

impl ShownPath {
    pub(super) fn of(spec: &CallSpec) -> Self {
        let path = spec.head.uri().path();
        match mask_path(path) {
            _ if spec.rules.hides_paths() => Self::Start(0),
            // The path of a gRPC call is the name of its method.
            Cow::Owned(masked) if spec.protocol.rpc_system().is_none() => {
                Self::Masked(masked.into())
            }
            _ => Self::Start(path.len()),
        }
    }

    /// The URI of the `spec` of which it was made.
    pub(super) fn uri<'a>(&'a self, spec: &'a CallSpec) -> UriText<'a> {
        let uri = spec.head.uri();
        let rest = match self {
            Self::Start(length) => &uri.rest[..*length],
            Self::Masked(masked) => masked,
        };
        UriText { rest, ..uri }
    }
}
