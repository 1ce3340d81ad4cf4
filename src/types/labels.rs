//! The parts of a request that may be logged.

use http::Method;

use super::UriText;

const CAPACITY: usize = 96;

/// The part of a request that may be logged. Inline, so that keeping it costs no allocation.
#[derive(Clone)]
pub(crate) struct RequestLabels {
    method: Option<Method>,
    text: [u8; CAPACITY],
    path_start: u8,
    end: u8,
    is_foreign: bool,
}

impl RequestLabels {
    /// The labels of an operation that is not HTTP.
    pub(crate) const NONE: Self = Self {
        method: None,
        text: [0; CAPACITY],
        path_start: 0,
        end: 0,
        is_foreign: false,
    };

    #[inline]
    pub(crate) fn new(method: Method, uri: UriText<'_>) -> Self {
        let is_foreign = !matches!(uri.scheme, "" | "http" | "https");
        let mut labels = Self {
            method: Some(method),
            is_foreign,
            ..Self::NONE
        };
        // Secrets are cut off on the way out, which is rare. But here the `@` might be lost.
        labels.push(if uri.authority.len() < CAPACITY / 2 {
            uri.authority
        } else {
            uri.authority()
        });
        labels.path_start = labels.end;
        labels.push(uri.rest);
        labels
    }

    pub(crate) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    pub(crate) fn authority(&self) -> &str {
        self.uri().authority()
    }

    pub(crate) fn path(&self) -> &str {
        self.uri().path()
    }

    /// Whether the URI's scheme is neither `http` nor `https`.
    pub(crate) fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    fn uri(&self) -> UriText<'_> {
        let (authority, rest) = self.text[..self.end.into()].split_at(self.path_start.into());
        UriText {
            scheme: "",
            authority: whole_characters(authority),
            rest: whole_characters(rest),
        }
    }

    #[inline]
    fn push(&mut self, text: &str) {
        let room = &mut self.text[self.end.into()..];
        let count = room.len().min(text.len());
        room[..count].copy_from_slice(&text.as_bytes()[..count]);
        self.end += count as u8;
    }
}

fn whole_characters(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Outgoing;

    fn get(uri: &str) -> http::Request<()> {
        http::Request::get(uri).body(()).unwrap()
    }

    #[test]
    fn labels_have_no_secrets_and_are_cut_between_characters() {
        let labels = RequestLabels::new(
            Method::GET,
            get("https://me:s3cret@[::1]:8443/a?s3cret").head().uri,
        );
        assert_eq!((labels.authority(), labels.path()), ("[::1]:8443", "/a"));
        let long = RequestLabels::new(
            Method::GET,
            get(&format!("http://[::1]/a{}", "é".repeat(60))).head().uri,
        );
        assert_eq!((long.authority(), long.path().len()), ("[::1]", 90));
    }
}
