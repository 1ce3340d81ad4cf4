//! What a login returns.

use std::fmt;
use std::time::Duration;

use http::HeaderValue;
use tower::BoxError;

/// An access token, as the login of a [`BearerLayer`](crate::BearerLayer) returns it.
///
/// `Debug` does not show it.
#[derive(Clone)]
#[must_use]
pub struct Token {
    secret: String,
    pub(super) lifetime: Option<Duration>,
}

impl Token {
    /// A token that is used until the server rejects it. Spaces and line ends around it are ignored.
    pub fn new(secret: impl Into<String>) -> Self {
        Self {
            secret: secret.into(),
            lifetime: None,
        }
    }

    /// Says how long the token is valid, so that the layer can replace it before it expires.
    pub fn expires_in(self, lifetime: impl Into<Option<Duration>>) -> Self {
        Self {
            lifetime: lifetime.into(),
            ..self
        }
    }

    /// The value of the `Authorization` header.
    pub(super) fn header(&self) -> Result<HeaderValue, BoxError> {
        let secret = self.secret.trim();
        let secret = secret.strip_prefix("Bearer ").unwrap_or(secret);
        let header = HeaderValue::try_from(format!("Bearer {secret}")).ok();
        let mut header = header
            .filter(|_| !secret.is_empty())
            .ok_or("the token is empty, or has a character that a header cannot hold")?;
        header.set_sensitive(true);
        Ok(header)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token")
            .field("expires_in", &self.lifetime)
            .finish_non_exhaustive()
    }
}
