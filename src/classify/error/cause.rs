//! From the causes of an error to two answers: is it transient, and did the request arrive?
//!
//! hyper also reports GOAWAY, or a cancellation, for a request whose head has already left. Only a body
//! that was read rules that out, and the layer cannot see an in-memory body being read.
//!
//! A proxy's 403 to CONNECT counts as transient, because hyper-util reports it as it does a 502.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use crate::classify::classify_response;
use crate::types::{Class, ErrorClass, ErrorKind};

/// The client cannot send this request, as a rule because of its URI.
pub(super) const INVALID: ErrorClass = ErrorClass::permanent(ErrorKind::InvalidRequest);

pub(super) const NETWORK_FAILURES: [(io::ErrorKind, ErrorKind); 11] = [
    (io::ErrorKind::TimedOut, ErrorKind::Timeout),
    (io::ErrorKind::ConnectionRefused, ErrorKind::Connect),
    (io::ErrorKind::AddrNotAvailable, ErrorKind::Connect),
    (io::ErrorKind::HostUnreachable, ErrorKind::Connect),
    (io::ErrorKind::NetworkUnreachable, ErrorKind::Connect),
    (io::ErrorKind::NetworkDown, ErrorKind::Connect),
    (io::ErrorKind::ConnectionReset, ErrorKind::ConnectionLost),
    (io::ErrorKind::ConnectionAborted, ErrorKind::ConnectionLost),
    (io::ErrorKind::BrokenPipe, ErrorKind::ConnectionLost),
    (io::ErrorKind::NotConnected, ErrorKind::ConnectionLost),
    (io::ErrorKind::UnexpectedEof, ErrorKind::ConnectionLost),
];

/// What one link of an error's chain shows.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "hyper"), allow(dead_code))]
pub(crate) enum Cause {
    /// The deeper causes happened while connecting.
    Connecting,
    /// The classification, unless a deeper cause is more exact.
    Tentative(ErrorClass),
    /// The classification. The deeper causes may be another client's, and would mislead.
    Final(ErrorClass),
    /// The user guarantees that nothing was sent.
    NotSent,
    /// TLS records made no sense. In a handshake the peer speaks no TLS; later it is damage.
    #[cfg_attr(not(feature = "rustls"), allow(dead_code))]
    GarbledTls,
    /// The server sent GOAWAY.
    GoAway,
    Io(io::ErrorKind),
    Unknown,
}

/// What the layer knows of an attempt that its error does not say.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Evidence {
    /// The transport polled this attempt's streamed body.
    pub(crate) body_polled: bool,
    /// The URI's scheme is neither `http` nor `https`.
    pub(crate) foreign_scheme: bool,
}

/// One error in a chain of causes.
pub(super) type Link = dyn StdError + 'static;

/// `Arc<T>` and `Box<T>` are errors of their own, whose `source` skips the `T`.
pub(super) fn downcast<T: StdError + 'static>(link: &Link) -> Option<&T> {
    let shared = || link.downcast_ref::<Arc<T>>().map(Arc::as_ref);
    let boxed = || link.downcast_ref::<Box<T>>().map(Box::as_ref);
    link.downcast_ref().or_else(shared).or_else(boxed)
}

/// The cause of an error that stands for this HTTP status.
pub(super) fn status_cause(status: StatusCode) -> Cause {
    let transient = classify_response(status, &HeaderMap::new()) == Class::Transient;
    Cause::Final(ErrorClass {
        transient,
        limited: status == StatusCode::TOO_MANY_REQUESTS,
        ..ErrorClass::permanent(ErrorKind::Status)
    })
}

/// Classifies a chain of causes, outermost first. Without proof, a request counts as sent.
pub(crate) fn classify_causes(
    causes: &mut dyn Iterator<Item = Cause>,
    evidence: Evidence,
) -> ErrorClass {
    let mut found = None;
    while let Some(cause) = causes.next() {
        match cause {
            // A body that was read went somewhere: to the first hop of a redirect.
            Cause::Connecting => {
                return connecting(causes, found, evidence).unsent_if(!evidence.body_polled);
            }
            Cause::NotSent => {
                let deeper = classify_causes(causes, Evidence::default());
                return ErrorClass {
                    unsent: true,
                    guaranteed: true,
                    ..ErrorClass::transient(deeper.kind)
                };
            }
            Cause::Final(class) => return class,
            // hyper also reports GOAWAY for a stream whose head it has already queued, but then
            // without having polled the body. Only the stream's own error proves a refusal.
            Cause::GoAway => {
                return ErrorClass::transient(ErrorKind::Refused).unsent_if(evidence.body_polled);
            }
            Cause::Tentative(class) => found = Some(class),
            Cause::GarbledTls => found = Some(ErrorClass::transient(ErrorKind::Tls)),
            // rustls's errors travel as `InvalidData`. One that refuses us is a deeper cause.
            Cause::Io(io::ErrorKind::InvalidData) if found.is_some() => {
                found = Some(ErrorClass::transient(ErrorKind::Tls));
            }
            Cause::Io(kind) => found = network_failure(kind).map(ErrorClass::transient).or(found),
            Cause::Unknown => {}
        }
    }
    found.unwrap_or(ErrorClass::permanent(ErrorKind::Other))
}

/// Classifies the causes of a connect error. `outer` is what the errors around it showed.
fn connecting(
    causes: impl Iterator<Item = Cause>,
    outer: Option<ErrorClass>,
    evidence: Evidence,
) -> ErrorClass {
    let mut found = outer;
    for cause in causes {
        found = match cause {
            // The request never left, so this is the connector's own traffic, to a proxy or a resolver.
            Cause::Final(class) => {
                return ErrorClass {
                    reset_code: None,
                    ..class
                };
            }
            Cause::Tentative(class) => Some(class),
            Cause::Io(io::ErrorKind::InvalidData) | Cause::GarbledTls => {
                Some(ErrorClass::permanent(ErrorKind::Tls))
            }
            Cause::Io(io::ErrorKind::TimedOut) => Some(ErrorClass::transient(ErrorKind::Timeout)),
            Cause::Io(io::ErrorKind::Other) if evidence.foreign_scheme => Some(INVALID),
            Cause::Io(_) | Cause::GoAway => Some(ErrorClass::transient(ErrorKind::Connect)),
            Cause::Connecting | Cause::NotSent | Cause::Unknown => found,
        };
    }
    let unknown = ErrorClass::transient(ErrorKind::Connect);
    found
        .or(evidence.foreign_scheme.then_some(INVALID))
        .unwrap_or(unknown)
}

fn network_failure(kind: io::ErrorKind) -> Option<ErrorKind> {
    NETWORK_FAILURES
        .iter()
        .find_map(|(known, failure)| (*known == kind).then_some(*failure))
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind as Io;

    use super::Cause::{Connecting, Final, GoAway, Tentative, Unknown};
    use super::*;

    const LOST: Cause = Tentative(ErrorClass::transient(ErrorKind::ConnectionLost));
    const TIMEOUT: Cause = Tentative(ErrorClass::transient(ErrorKind::Timeout));
    const CLOSED: Cause = Final(ErrorClass::permanent(ErrorKind::ServiceClosed));

    fn describe(causes: &[Cause], evidence: Evidence) -> String {
        let class = classify_causes(&mut causes.iter().copied(), evidence);
        let lasting = if class.is_transient() {
            "transient"
        } else {
            "permanent"
        };
        format!(
            "{} {lasting}{}",
            class.kind(),
            if class.is_unsent() { " unsent" } else { "" }
        )
    }

    #[test]
    fn chains_are_read_from_the_outside() {
        let io = Cause::Io;
        for (causes, expected) in [
            (&[Unknown][..], "other permanent"),
            (&[io(Io::InvalidData)], "other permanent"),
            (&[io(Io::ConnectionRefused)], "connect transient"),
            (
                &[Unknown, io(Io::ConnectionReset)],
                "connection_lost transient",
            ),
            (&[LOST, io(Io::TimedOut)], "timeout transient"),
            (&[LOST, io(Io::Other)], "connection_lost transient"),
            (&[LOST, io(Io::InvalidData)], "tls transient"),
            (&[Cause::NotSent, Unknown], "other transient unsent"),
            (&[Cause::NotSent, CLOSED], "service_closed transient unsent"),
            (&[CLOSED, Cause::NotSent], "service_closed permanent"),
            (&[LOST, GoAway], "refused transient"),
            (
                &[CLOSED, Connecting, io(Io::ConnectionRefused)],
                "service_closed permanent",
            ),
            (
                &[Connecting, Unknown, io(Io::ConnectionRefused)],
                "connect transient unsent",
            ),
            (
                &[Connecting, Unknown, io(Io::TimedOut), Unknown],
                "timeout transient unsent",
            ),
            (
                &[Connecting, io(Io::Other), io(Io::InvalidData), Unknown],
                "tls permanent unsent",
            ),
            (&[Connecting, io(Io::Other)], "connect transient unsent"),
            (&[Connecting, Unknown], "connect transient unsent"),
            (
                &[Connecting, Final(INVALID)],
                "invalid_request permanent unsent",
            ),
            (&[Connecting, Unknown, Unknown], "connect transient unsent"),
            (
                &[Connecting, CLOSED, LOST],
                "service_closed permanent unsent",
            ),
            (&[Connecting, TIMEOUT], "timeout transient unsent"),
            (&[TIMEOUT, Connecting, Unknown], "timeout transient unsent"),
        ] {
            assert_eq!(
                describe(causes, Evidence::default()),
                expected,
                "{causes:?}"
            );
        }
    }

    #[test]
    fn a_polled_body_proves_a_goaway_and_disproves_a_connect_error() {
        let polled = Evidence {
            body_polled: true,
            ..Evidence::default()
        };
        assert_eq!(
            describe(&[LOST, GoAway], polled),
            "refused transient unsent"
        );
        assert_eq!(
            describe(&[Connecting, Cause::Io(Io::ConnectionRefused)], polled),
            "connect transient"
        );
    }

    #[test]
    fn a_foreign_scheme_is_blamed_only_when_nothing_else_is() {
        let foreign = Evidence {
            foreign_scheme: true,
            ..Evidence::default()
        };
        let connect = |kind| describe(&[Connecting, Cause::Io(kind), Unknown], foreign);
        assert_eq!(connect(Io::Other), "invalid_request permanent unsent");
        assert_eq!(connect(Io::ConnectionRefused), "connect transient unsent");
    }

    #[test]
    fn only_a_requests_own_timeout_counts_as_expired() {
        let expired = |causes: &[Cause]| {
            classify_causes(&mut causes.iter().copied(), Evidence::default()).expired
        };
        assert!(expired(&[Tentative(ErrorClass::EXPIRED)]) && !expired(&[TIMEOUT]));
    }

    #[test]
    fn a_reset_of_the_connectors_own_stream_is_not_ours() {
        let reset = ErrorClass {
            reset_code: Some(8),
            ..ErrorClass::transient(ErrorKind::Reset)
        };
        assert_eq!(
            classify_causes(
                &mut [Connecting, Final(reset)].into_iter(),
                Evidence::default()
            )
            .reset_code,
            None
        );
    }
}
