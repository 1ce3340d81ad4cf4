//! The parts of a request that may be logged.

use http::Method;

use super::UriText;

const CAPACITY: usize = 96;

/// The part of a request that may be logged.
#[derive(Clone)]
pub(crate) struct RequestLabels {
    method: Option<Method>,
    scheme: Option<&'static str>,
    text: [u8; CAPACITY],
    path_start: u8,
    end: u8,
}

impl RequestLabels {
    /// The labels of an operation that is not HTTP.
    pub(crate) const NONE: Self = Self {
        method: None,
        scheme: None,
        text: [0; CAPACITY],
        path_start: 0,
        end: 0,
    };

    #[inline]
    pub(crate) fn new(method: Method, uri: UriText<'_>) -> Self {
        let mut labels = Self {
            method: Some(method),
            scheme: ["http", "https"]
                .into_iter()
                .find(|scheme| *scheme == uri.scheme),
            ..Self::NONE
        };
        labels.push(uri.authority());
        labels.path_start = labels.end;
        labels.push(uri.path());
        labels
    }

    pub(crate) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    pub(crate) fn scheme(&self) -> Option<&'static str> {
        self.scheme
    }

    pub(crate) fn hide_path(&mut self) {
        self.end = self.path_start;
    }

    pub(crate) fn authority(&self) -> &str {
        whole_characters(&self.text[..self.path_start.into()])
    }

    pub(crate) fn path(&self) -> &str {
        whole_characters(&self.text[self.path_start.into()..self.end.into()])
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
