//! The origin of an endpoint.

use std::error::Error as StdError;
use std::fmt;
use std::net::Ipv6Addr;

use http::Uri;
use http::uri::{Authority, Scheme};

use super::UriText;

/// A scheme, a host and an optional port, in lower case.
#[derive(PartialEq, Eq)]
pub struct Origin {
    pub(crate) scheme: Scheme,
    pub(crate) authority: Authority,
    text: String,
}

/// Why a list of endpoints is invalid. The message names the endpoint and the rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointError(String);

impl Origin {
    /// Reads `http://host:port`. Spaces around it, capital letters and a final slash are accepted.
    pub(crate) fn parse(given: &str) -> Result<Self, EndpointError> {
        let invalid = |rule| EndpointError::invalid(given, rule);
        let text = given.trim().to_ascii_lowercase();
        let (scheme, rest) = match text.split_once("://") {
            Some(("http", rest)) => (Scheme::HTTP, rest),
            Some(("https", rest)) => (Scheme::HTTPS, rest),
            _ => return Err(invalid("must start with http:// or https://")),
        };
        let authority = parse_authority(rest.strip_suffix('/').unwrap_or(rest)).map_err(invalid)?;
        Ok(Self {
            text: format!("{scheme}://{authority}"),
            scheme,
            authority,
        })
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn to_uri(&self) -> Uri {
        self.text.parse().unwrap_or_default()
    }

    pub(crate) fn uri(&self) -> UriText<'_> {
        UriText {
            scheme: self.scheme.as_str(),
            authority: self.authority.as_str(),
            rest: "",
        }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl EndpointError {
    pub(crate) fn new(message: String) -> Self {
        Self(message)
    }

    /// User info and a query may be secrets, so the message leaves them out.
    pub(crate) fn invalid(given: &str, rule: &str) -> Self {
        let (scheme, rest) = given.split_at(given.find("://").map_or(0, |at| at + 3));
        let rest = rest.split_once('?').map_or(rest, |(before, _)| before);
        let rest = rest.rsplit_once('@').map_or(rest, |(_, after)| after);
        let shown: String = scheme.chars().chain(rest.chars()).take(256).collect();
        Self(format!("{shown:?} {rule}"))
    }
}

impl fmt::Display for EndpointError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid endpoints: {}", self.0)
    }
}

impl StdError for EndpointError {}

/// Reads `host` or `host:port`, or returns the rule that it breaks.
///
/// `Authority` alone is too lenient: it accepts user info, and a port that is no number.
pub(crate) fn parse_authority(text: &str) -> Result<Authority, &'static str> {
    const HOST: &str =
        "must have a host name in ASCII, an IPv4 address, or an IPv6 address in brackets";
    if text.contains('@') {
        return Err("must not have user info");
    }
    if text.contains(['/', '?', '#']) {
        return Err("must not have a path, a query or a fragment");
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_host = match host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            (1..=255).contains(&host.len())
                && host
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        }
    };
    let is_port = |port: &str| !port.starts_with(['+', '0']) && port.parse::<u16>().is_ok();
    match (is_host, port.is_none_or(is_port)) {
        (false, _) => Err(HOST),
        (_, false) => Err("must have a port from 1 to 65535, or none"),
        _ => text.parse().map_err(|_| HOST),
    }
}
