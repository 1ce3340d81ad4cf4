//! What the observer sees.

use std::fmt;
use std::time::Duration;

use http::{HeaderValue, Method};

use super::origin::default_port;
use super::{AttemptRecord, Origin, Report, StateChange, UriText};

/// How many bytes of the authority and the path are shown.
const MAX_SHOWN: usize = 96;
/// The same for the name of a gRPC method. Real ones are far shorter.
const MAX_RPC_METHOD: usize = 1024;

/// One step of one call, as given to [`Policy::observer`](crate::Policy::observer).
pub struct Event<'a> {
    pub(crate) kind: EventKind<'a>,
    pub(crate) call_id: u64,
    pub(crate) is_hedge: bool,
    pub(crate) method: Option<&'a Method>,
    pub(crate) uri: UriText<'a>,
    /// OpenTelemetry's name for the protocol, unless that is plain HTTP.
    pub(crate) rpc_system: Option<&'static str>,
    pub(crate) endpoint: Option<&'a Origin>,
    pub(crate) key: Option<&'a HeaderValue>,
}

impl<'a> Event<'a> {
    /// What happened.
    pub fn kind(&self) -> EventKind<'a> {
        self.kind
    }

    /// A random number that is the same in all events of one call.
    pub fn call_id(&self) -> u64 {
        self.call_id
    }

    /// Whether the attempt that starts or ends is a copy of one that was still running.
    pub fn is_hedge(&self) -> bool {
        self.is_hedge
    }

    /// The request's method. `None` under [`Policy::run`](crate::Policy::run).
    pub fn method(&self) -> Option<&'a Method> {
        self.method
    }

    /// The host and port of the [endpoint](Self::endpoint), or else those in the request's URI. An
    /// empty string if there is neither.
    pub fn authority(&self) -> &'a str {
        self.endpoint.map_or_else(
            || cut(self.uri.authority(), MAX_SHOWN),
            |endpoint| endpoint.authority.as_str(),
        )
    }

    /// The [endpoint](crate::Endpoints) of the attempt that starts or ends, such as `http://a:80`.
    /// In other events, that of the attempt that ended last.
    pub fn endpoint(&self) -> Option<&'a str> {
        self.endpoint.map(Origin::as_str)
    }

    /// The request's path, cut so that it fits in 96 bytes together with the authority. A segment
    /// that could be a token is `***`. It is empty under [`Policy::hide_paths`](crate::Policy::hide_paths).
    pub fn path(&self) -> &'a str {
        let room = MAX_SHOWN.saturating_sub(self.uri.authority().len());
        cut(self.uri.path(), room)
    }

    /// The request's idempotency key. A generated key can be saved here before it is first sent.
    pub fn idempotency_key(&self) -> Option<&'a HeaderValue> {
        self.key
    }

    pub(crate) fn host_and_port(&self) -> (&'a str, Option<u16>) {
        let authority = self.authority();
        let split = authority
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
        let (host, port) = split.unwrap_or((authority, None));

        (host, port.or(self.scheme().map(default_port)))
    }

    /// The host without the brackets of an IPv6 address.
    pub(crate) fn address(&self) -> Option<&'a str> {
        Some(self.host_and_port().0.trim_matches(['[', ']'])).filter(|host| !host.is_empty())
    }

    /// The service and the method of a gRPC call.
    pub(crate) fn rpc_method(&self) -> Option<&'a str> {
        let path = cut(self.uri.path().trim_start_matches('/'), MAX_RPC_METHOD);
        self.rpc_system
            .and(Some(path))
            .filter(|path| !path.is_empty())
    }

    pub(crate) fn scheme(&self) -> Option<&'a str> {
        let scheme = self.endpoint.map_or(self.uri, Origin::uri).scheme;
        matches!(scheme, "http" | "https").then_some(scheme)
    }
}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("kind", &self.kind)
            .field("call_id", &self.call_id)
            .field("method", &self.method())
            .field("authority", &self.authority())
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}

/// The steps of a call.
///
/// Each attempt that starts also ends, and each call that has an event ends in `Finished` or `Dropped`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// The attempt of this number is about to be sent.
    AttemptStarted(u32),
    /// An attempt succeeded, failed or was cancelled.
    AttemptEnded(&'a AttemptRecord),
    /// The call sleeps this long before its next attempt.
    ///
    /// A stay in a circuit's queue gives one event, with the longest that it is expected to last.
    /// A first attempt that waits for the inner service's readiness gives one with zero.
    Waiting(Duration),
    /// The call is over. A success at the first attempt has this event too.
    Finished(&'a Report),
    /// A gRPC call has ended with this status code. It follows `Finished`, which comes
    /// with the response's headers, and only under a [`TrailersLayer`](crate::grpc::TrailersLayer).
    GrpcStatus(u8),
    /// The caller has dropped the call before it finished.
    Dropped,
    /// A circuit, an endpoint or a quota has changed its state. One call tells of each change: the one
    /// that caused it, or else the next.
    StateChanged(&'a StateChange),
}

/// As much of a name from outside as is shown.
pub(crate) fn shown(text: &str) -> &str {
    cut(text, MAX_SHOWN)
}

fn cut(text: &str, most: usize) -> &str {
    let mut starts = (0..=most).rev().filter_map(|end| text.get(..end));
    starts.next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event<'a>(authority: &'a str, rest: &'a str) -> Event<'a> {
        Event {
            call_id: 1,
            is_hedge: false,
            kind: EventKind::AttemptStarted(1),
            method: None,
            uri: UriText {
                scheme: "",
                authority,
                rest,
                may_have_fragment: false,
            },
            rpc_system: None,
            endpoint: None,
            key: None,
        }
    }

    #[test]
    fn the_port_is_split_from_an_ipv6_address() {
        assert_eq!(
            event("[::1]:8443", "").host_and_port(),
            ("[::1]", Some(8443))
        );
        assert_eq!(event("[::1]", "").host_and_port(), ("[::1]", None));
    }

    #[test]
    fn labels_have_no_secrets_and_are_cut_between_characters() {
        let secret = event("me:s3cret@[::1]:8443", "/a?s3cret");
        assert_eq!((secret.authority(), secret.path()), ("[::1]:8443", "/a"));
        let path = format!("/a{}", "é".repeat(60));
        let long = event("[::1]", &path);
        assert_eq!((long.authority(), long.path().len()), ("[::1]", 90));
    }
}
