//! What the user's classifier and wait parsers see.

use std::error::Error as StdError;
use std::fmt;

use http::{HeaderMap, Method, StatusCode};

use super::ErrorKind;

/// The result of one attempt: a response or an error.
///
/// When the body of a buffered response breaks, a failing status is shown first, without its
/// body. Unless that is classed as a failure, the body's error is shown next.
#[derive(Clone, Copy)]
pub struct AttemptResult<'a> {
    pub(crate) number: u32,
    pub(crate) method: Option<&'a Method>,
    pub(crate) path: &'a str,
    pub(crate) grpc_code: Option<u8>,
    pub(crate) head: Option<(StatusCode, &'a HeaderMap)>,
    pub(crate) body: Option<&'a [u8]>,
    pub(crate) error: Option<(ErrorKind, &'a (dyn StdError + 'static))>,
}

impl<'a> AttemptResult<'a> {
    /// That of the attempt of this `number`, before anything is known of how it has ended.
    pub(crate) fn of_request(number: u32, method: Option<&'a Method>, path: &'a str) -> Self {
        Self {
            number,
            method,
            path,
            grpc_code: None,
            head: None,
            body: None,
            error: None,
        }
    }

    /// The attempt's number, counted from 1.
    pub fn attempt(&self) -> u32 {
        self.number
    }

    /// The request's method. `None` under [`Policy::run`](crate::Policy::run).
    pub fn method(&self) -> Option<&'a Method> {
        self.method
    }

    /// The request's path, without its query. For gRPC that is `/service/method`.
    pub fn path(&self) -> &'a str {
        self.path
    }

    /// The gRPC status code that a failure of a gRPC call carries or maps to.
    pub fn grpc_code(&self) -> Option<u8> {
        self.grpc_code
    }

    /// The response's status.
    pub fn status(&self) -> Option<StatusCode> {
        self.head.map(|(status, _)| status)
    }

    /// The response's headers.
    pub fn headers(&self) -> Option<&'a HeaderMap> {
        self.head.map(|(_, headers)| headers)
    }

    /// The response's body, if [`BufferResponseLayer`](crate::BufferResponseLayer) has all of it.
    ///
    /// With [`first_frame`](crate::BufferResponseLayer::first_frame), a success has only its start.
    pub fn body(&self) -> Option<&'a [u8]> {
        self.body
    }

    /// The error.
    pub fn error(&self) -> Option<&'a (dyn StdError + 'static)> {
        self.error.map(|(_, error)| error)
    }

    /// The kind of the error.
    pub fn error_kind(&self) -> Option<ErrorKind> {
        self.error.map(|(kind, _)| kind)
    }
}

impl fmt::Debug for AttemptResult<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttemptResult")
            .field("attempt", &self.number)
            .field("status", &self.status())
            .field("error_kind", &self.error_kind())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_shows_its_parts_but_debug_hides_them() {
        let headers = HeaderMap::from_iter([(http::header::COOKIE, "s3cret".parse().unwrap())]);
        let error = std::io::Error::other("s3cret");
        let result = AttemptResult {
            number: 3,
            method: None,
            path: "/s3cret",
            grpc_code: None,
            head: Some((StatusCode::IM_A_TEAPOT, &headers)),
            body: Some(b"s3cret"),
            error: Some((ErrorKind::Other, &error)),
        };
        assert_eq!(result.attempt(), 3);
        assert_eq!(result.headers(), Some(&headers));
        assert_eq!(result.body(), Some(&b"s3cret"[..]));
        assert!(
            result
                .error()
                .is_some_and(|error| error.is::<std::io::Error>())
        );
        assert_eq!(
            format!("{result:?}"),
            "AttemptResult { attempt: 3, status: Some(418), error_kind: Some(Other), .. }"
        );
    }
}
