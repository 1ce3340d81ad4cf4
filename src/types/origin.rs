//! The origin of an endpoint.

use std::error::Error as StdError;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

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

    /// The origin of a request's URI. If that names none, its text is empty.
    pub(crate) fn of(uri: UriText<'_>) -> Self {
        Self::parse(&format!("{}://{}", uri.scheme, uri.authority())).unwrap_or(Self {
            scheme: Scheme::HTTP,
            authority: Authority::from_static("invalid"),
            text: String::new(),
        })
    }

    /// The same scheme and port at another `host`.
    pub(crate) fn with_host(&self, host: &str) -> Option<Self> {
        let port = Some(self.port()).filter(|port| *port != self.default_port());
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        Self::parse(&format!("{}://{host}{port}", self.scheme)).ok()
    }

    /// Without the brackets of an IPv6 address.
    pub(crate) fn bare_host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        self.bare_host().parse().ok()
    }

    pub(crate) fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(self.default_port())
    }

    /// Whether a client that maps the name of `other` to this address would get here, and trust nobody else.
    pub(crate) fn is_reached_by(&self, other: &Self) -> bool {
        // A URL reads a host as an address if its last label is a number, in any base.
        let last_label = other
            .bare_host()
            .rsplit('.')
            .find(|label| !label.is_empty());
        let is_name = other.ip().is_none()
            && last_label.is_some_and(|it| it.starts_with(char::is_alphabetic));
        let is_same_port = other
            .authority
            .port_u16()
            .is_none_or(|port| port == self.port());
        self.scheme == Scheme::HTTP && self.ip().is_some() && is_name && is_same_port
    }

    fn default_port(&self) -> u16 {
        default_port(self.scheme.as_str())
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
            ..UriText::default()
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
        let mark = given
            .find("://")
            .filter(|at| !given[..*at].contains([':', '?']));
        let (scheme, rest) = given.split_at(mark.map_or(0, |at| at + 3));
        // Either may hold the other's mark, so only what is outside both is shown.
        let start = rest.rfind('@').map_or(0, |at| at + 1);
        let rest = rest
            .get(start..rest.find(['?', '#']).unwrap_or(rest.len()))
            .unwrap_or("...");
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
            let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
            (1..=255).contains(&host.len()) && host.bytes().all(is_valid)
        }
    };
    let is_port = |port: &str| !port.starts_with(['+', '0']) && port.parse::<u16>().is_ok();
    match (is_host, port.is_none_or(is_port)) {
        (false, _) => Err(HOST),
        (_, false) => Err("must have a port from 1 to 65535, or none"),
        _ => text.parse().map_err(|_| HOST),
    }
}

pub(super) fn default_port(scheme: &str) -> u16 {
    if scheme == "https" { 443 } else { 80 }
}
