//! One view of a request's head, whichever client's type it came in.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use http::{Extensions, HeaderMap, Method, Uri, Version};

use super::mask_path;

/// The head of a request, as given to [`Policy::route`](crate::Policy::route) and
/// [`Policy::partition_by`](crate::Policy::partition_by).
pub struct RequestHead<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: UriText<'a>,
    pub(crate) version: Version,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: Cow<'a, Extensions>,
    /// A limit that the client itself puts on each attempt of this request.
    pub(crate) timeout: Option<Duration>,
}

/// A URI in three parts, each empty if absent.
#[derive(Clone, Copy, Default)]
#[allow(
    missing_debug_implementations,
    reason = "it holds the query, and is public in name only"
)]
pub struct UriText<'a> {
    pub(crate) scheme: &'a str,
    /// With its user info.
    pub(crate) authority: &'a str,
    /// The path, the query and any fragment.
    pub(crate) rest: &'a str,
    /// False for a `Uri`, which drops it. That spares each call a search.
    pub(crate) may_have_fragment: bool,
}

/// What is compared to find out whether two layers have the same request.
#[derive(Clone, Copy)]
pub(crate) struct Likeness {
    /// A hash of the method, the path and the query.
    pub(crate) target: u64,
    /// A hash of the origin.
    pub(crate) origin: u64,
    /// Whether it has the extension with which a retry layer marks its own request.
    pub(crate) has_mark: bool,
    /// Whether it has the endpoint of an attempt, but goes somewhere else.
    pub(crate) has_left_endpoint: bool,
}

impl<'a> RequestHead<'a> {
    /// The method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The URI's host and port, without user info. Empty for a relative URI.
    pub fn authority(&self) -> &'a str {
        self.uri.authority()
    }

    /// The URI's path, without its query.
    pub fn path(&self) -> &'a str {
        self.uri.path()
    }

    /// The headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// The extension of type `T`.
    pub fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.extensions.get()
    }
}

impl<'a> UriText<'a> {
    /// The parts of a URL that has been parsed and written out, as reqwest's are.
    pub(crate) fn split(url: &'a str) -> Self {
        let colon = url.bytes().position(|byte| byte == b':');
        let (scheme, rest) = colon.map_or(("", ""), |at| (&url[..at], &url[at + 1..]));
        let (authority, rest) = match rest.strip_prefix("//") {
            Some(rest) => {
                let end = rest.bytes().position(|it| matches!(it, b'/' | b'?' | b'#'));
                rest.split_at(end.unwrap_or(rest.len()))
            }
            None => ("", rest),
        };
        Self {
            scheme,
            authority,
            rest,
            may_have_fragment: true,
        }
    }

    /// Whether the scheme is one that no HTTP connector accepts.
    pub(crate) fn is_foreign(self) -> bool {
        !matches!(self.scheme, "" | "http" | "https")
    }

    pub(crate) fn authority(self) -> &'a str {
        let user_info = self.authority.bytes().rposition(|byte| byte == b'@');
        &self.authority[user_info.map_or(0, |at| at + 1)..]
    }

    /// The path and the query, without the first slash, which a URI may lack.
    pub(crate) fn target(self) -> &'a str {
        let fragment = self.may_have_fragment.then(|| self.rest.find('#'));
        let target = &self.rest[..fragment.flatten().unwrap_or(self.rest.len())];
        target.strip_prefix('/').unwrap_or(target)
    }

    pub(crate) fn query(self) -> &'a str {
        let query = self.rest[self.path().len()..].strip_prefix('?');
        query
            .and_then(|it| it.split('#').next())
            .unwrap_or_default()
    }

    pub(crate) fn path(self) -> &'a str {
        let end = (self.rest.as_bytes().iter()).position(|byte| matches!(byte, b'?' | b'#'));
        &self.rest[..end.unwrap_or(self.rest.len())]
    }
}

impl<'a> From<&'a Uri> for UriText<'a> {
    fn from(uri: &'a Uri) -> Self {
        Self {
            scheme: uri.scheme_str().unwrap_or_default(),
            authority: uri.authority().map_or("", |authority| authority.as_str()),
            rest: uri.path_and_query().map_or("", |rest| rest.as_str()),
            may_have_fragment: false,
        }
    }
}

impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", self.method)
            .field("authority", &self.authority())
            .field("path", &mask_path(self.path()))
            .finish_non_exhaustive()
    }
}
