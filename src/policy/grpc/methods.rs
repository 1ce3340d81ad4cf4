//! What the definition of a gRPC service says of its methods.

use std::collections::HashMap;

use super::{MethodKind, names};

/// Which gRPC methods are idempotent and which take a single message, for
/// [`Policy::grpc_methods`](crate::Policy::grpc_methods). A request shows neither.
///
/// A name is `package.Service/Method`, or `package.Service` for all its methods. A leading slash is
/// accepted. A request's own [`Idempotency`](crate::Idempotency) outranks what is said here.
///
/// ```
/// use tower_safe_retry::{Policy, grpc};
///
/// let methods = grpc::Methods::new()
///     .single_message(["etcdserverpb.KV"])
///     .no_side_effects(["etcdserverpb.KV/Range"]);
/// let policy = Policy::new().grpc_methods(methods);
/// ```
///
/// With the feature `grpc-descriptor`, `from_descriptor_set` reads all this from the `.proto` files.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Methods(HashMap<String, MethodKind>);

impl Methods {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads an encoded `FileDescriptorSet`, as `protoc` or tonic's build script writes it.
    ///
    /// It takes each method's `idempotency_level`, and whether its client streams.
    ///
    /// # Errors
    ///
    /// If the bytes are not a descriptor set, are more than 64 MiB, or define no method.
    #[cfg(feature = "grpc-descriptor")]
    pub fn from_descriptor_set(encoded: &[u8]) -> Result<Self, super::DescriptorError> {
        super::descriptor::read(encoded).map(Self)
    }

    /// Adds methods that only read, as `idempotency_level = NO_SIDE_EFFECTS` says.
    ///
    /// They are treated as a GET is: retried, hedged, and moved to a fallback endpoint.
    pub fn no_side_effects(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(names, |kind| kind.has_no_side_effects = true)
    }

    /// Adds methods that may be repeated, as `idempotency_level = IDEMPOTENT` says.
    ///
    /// They are treated as a PUT is: retried, but not hedged.
    pub fn idempotent(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(names, |kind| kind.is_idempotent = true)
    }

    /// Adds methods that take one message: the unary and the server-streaming ones.
    ///
    /// Their handlers cannot start without that message. So a call that failed before its message
    /// was read was not applied, and is retried. Never list a method whose client streams, since its
    /// handler may act on the headers alone.
    pub fn single_message(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(names, |kind| kind.takes_single_message = true)
    }

    /// All that is said of the method and of its service.
    pub(crate) fn for_path(&self, path: &str) -> MethodKind {
        let [method, service, _] =
            names(path).map(|name| self.0.get(name).copied().unwrap_or_default());
        MethodKind {
            is_idempotent: method.is_idempotent || service.is_idempotent,
            has_no_side_effects: method.has_no_side_effects || service.has_no_side_effects,
            takes_single_message: method.takes_single_message || service.takes_single_message,
        }
    }

    fn with(
        mut self,
        names: impl IntoIterator<Item: AsRef<str>>,
        change: fn(&mut MethodKind),
    ) -> Self {
        for name in names {
            let name = name.as_ref().trim().trim_matches('/');
            if !name.is_empty() {
                change(self.0.entry(name.to_owned()).or_default());
            }
        }
        self
    }
}
