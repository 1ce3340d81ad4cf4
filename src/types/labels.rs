//! The parts of a request that may be logged.

use http::Method;

use super::UriText;

const CAPACITY: usize = 96;

/// The part of a request that may be logged.
///
/// Most observers ask for little, so it holds the saved bytes and finds each part only on demand.
#[derive(Clone, Copy, Default)]
pub(crate) struct RequestLabels<'a> {
    /// Absent for an operation that is not HTTP.
    pub(crate) method: Option<&'a Method>,
    pub(crate) scheme: &'a [u8],
    /// With its user info.
    pub(crate) authority: &'a [u8],
    /// With the query. Empty if the path is hidden.
    pub(crate) rest: &'a [u8],
}

impl<'a> RequestLabels<'a> {
    pub(crate) fn scheme(&self) -> Option<&'a str> {
        ["http", "https"]
            .into_iter()
            .find(|scheme| scheme.as_bytes() == self.scheme)
    }

    pub(crate) fn authority(&self) -> &'a str {
        let uri = UriText {
            authority: whole_characters(self.authority),
            ..UriText::default()
        };
        cut(uri.authority(), CAPACITY)
    }

    pub(crate) fn path(&self) -> &'a str {
        cut(path_of(self.rest), CAPACITY - self.authority().len())
    }
}

/// The path in the bytes of a path and a query.
pub(super) fn path_of(rest: &[u8]) -> &str {
    UriText {
        rest: whole_characters(rest),
        ..UriText::default()
    }
    .path()
}

fn cut(text: &str, most: usize) -> &str {
    whole_characters(&text.as_bytes()[..text.len().min(most)])
}

fn whole_characters(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels<'a>(authority: &'a str, rest: &'a str) -> RequestLabels<'a> {
        RequestLabels {
            authority: authority.as_bytes(),
            rest: rest.as_bytes(),
            ..RequestLabels::default()
        }
    }

    #[test]
    fn labels_have_no_secrets_and_are_cut_between_characters() {
        let secret = labels("me:s3cret@[::1]:8443", "/a?s3cret");
        assert_eq!((secret.authority(), secret.path()), ("[::1]:8443", "/a"));
        let path = format!("/a{}", "é".repeat(60));
        let long = labels("[::1]", &path);
        assert_eq!((long.authority(), long.path().len()), ("[::1]", 90));
    }
}
