//! Which paths the `path_prefix` of a route covers.
//!
//! Servers differ in how they read a path. A route that forbids retries must cover every spelling
//! that might reach its handler. Any other route covers only those that surely do.

use percent_encoding::percent_decode_str;

/// A proxy may decode a path before the server does.
const DECODINGS: usize = 2;

#[derive(Clone)]
pub(super) enum Prefix {
    /// The path starts with these segments, as they are written.
    Exact(String),
    /// The path starts with these segments in some spelling. `None` stands for any one segment.
    Wide(Vec<Option<String>>),
}

impl Prefix {
    /// `text` as the prefix of a route that forbids retries, and whether it was read exactly.
    pub(super) fn wide(text: &str) -> (Self, bool) {
        let is_plain = |c: char| !c.is_ascii() || c.is_alphanumeric() || "-._~@:=".contains(c);
        let mut pattern = Vec::new();
        for segment in segments(&decode(text)) {
            if segment.starts_with([':', '<', '$']) {
                pattern.push(None);
            } else if segment.chars().all(is_plain) {
                pattern.push(Some(segment.to_owned()));
            } else {
                // A regular expression or a list, which may stand for any number of segments.
                return (Self::Wide(pattern), false);
            }
        }
        let is_exact = pattern.iter().all(Option::is_some);
        (Self::Wide(pattern), is_exact)
    }

    pub(super) fn covers(&self, path: &str) -> bool {
        match self {
            // A path that climbs may lead anywhere.
            _ if climbs(path) => matches!(self, Self::Wide(_)),
            Self::Exact(prefix) => {
                let mut given = if path.is_empty() { "/" } else { path }.split('/');
                let is_next = |wanted: &str| {
                    given.next().is_some_and(|given| {
                        given == wanted || (!wanted.is_ascii() && decode_once(given) == wanted)
                    })
                };
                let whole = prefix.strip_suffix('/');
                whole.unwrap_or(prefix).split('/').all(is_next)
                    && (whole.is_none() || given.next().is_some())
            }
            Self::Wide(pattern) => {
                let path = decode(path);
                let mut given = segments(&path);
                pattern.iter().all(|wanted| {
                    given
                        .next()
                        .is_some_and(|given| wanted.as_ref().is_none_or(|wanted| wanted == given))
                })
            }
        }
    }
}

/// Whether some server would find a `..` segment in `path`.
pub(super) fn climbs(path: &str) -> bool {
    path.contains(['.', '%']) && segments(&decode(path)).any(|segment| segment == "..")
}

fn decode(path: &str) -> String {
    (0..DECODINGS)
        .fold(path.to_owned(), |path, _| decode_once(&path))
        .to_lowercase()
}

fn decode_once(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The segments that a lenient server sees: without parameters, and without empty ones or `.`.
fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', '\\'])
        .filter_map(|segment| segment.split(';').next())
        .filter(|segment| !matches!(*segment, "" | "."))
}
