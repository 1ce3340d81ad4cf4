//! Takes what may be a secret out of a URL that is shown to people.

use std::borrow::Cow;

const MASK: &str = "***";

/// No token that is meant to resist guessing is shorter, and no word in a path is longer.
const SHORTEST_TOKEN: usize = 16;
const LONGEST_WORD: usize = 31;

/// Whether `text` looks like `xoxb-2d8f71c0a93b` or a UUID, rather than like `recommendations`,
/// `listOpenOrders` or `apiextensions.k8s.io`. In doubt it is a token.
pub(crate) fn could_be_token(text: &str) -> bool {
    text.len() >= SHORTEST_TOKEN
        && text.split('.').any(|part| {
            let capitals = part.bytes().filter(u8::is_ascii_uppercase).count();
            let is_random =
                part.bytes().any(|it| it.is_ascii_digit()) || 4 * capitals >= part.len();
            part.len() > LONGEST_WORD || (part.len() >= SHORTEST_TOKEN && is_random)
        })
}

/// The `path` without the segments that could be a token, as those of webhooks and bots are.
pub(crate) fn mask_path(path: &str) -> Cow<'_, str> {
    if path.len() < SHORTEST_TOKEN || !path.split('/').any(could_be_token) {
        return path.into();
    }
    let segments = path
        .split('/')
        .map(|it| if could_be_token(it) { MASK } else { it });
    segments.collect::<Vec<_>>().join("/").into()
}

/// An absolute or relative `url` without its user info, its query and any token in its path.
pub(super) fn redact_url(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let Some((scheme, rest)) = url
        .split_once("//")
        .filter(|(start, _)| !start.contains('/'))
    else {
        return mask_path(url).into();
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    format!("{scheme}//{host}{}", mask_path(path))
}

/// The `text` of an error, in which each absolute URL is redacted.
pub(super) fn redact_urls(text: &str) -> String {
    let ends_word = |c: char| c.is_whitespace() || c == '"';
    let word = |word: &str| {
        let (word, end) = word.split_at(word.trim_end_matches(ends_word).len());
        match word.split_once("://") {
            Some((start, rest)) => format!("{start}:{}{end}", redact_url(&format!("//{rest}"))),
            None => format!("{word}{end}"),
        }
    };
    text.split_inclusive(ends_word).map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_masked_and_names_are_not() {
        for token in [
            "XXXXXXXXXXXXXXXXXXXXXXXX",
            "qhZtLmWvRbKcXnPdYsGfJaUe",
            "bot110201543:AAHdqTcvCH1vGWJxfSeo",
            "f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
            "eyJhbGciOiJub25lIn0.e30.",
        ] {
            assert_eq!(
                mask_path(&format!("/hooks/{token}/send")),
                "/hooks/***/send"
            );
        }
        for name in [
            "17",
            "customresourcedefinitions",
            "apiextensions.k8s.io",
            "listOpenOrdersByDay",
        ] {
            assert_eq!(mask_path(&format!("/v1/{name}")), format!("/v1/{name}"));
        }
    }

    #[test]
    fn a_url_keeps_its_origin_and_its_path() {
        for (url, shown) in [
            (
                "https://me:s3cret@a.test:8443/b//c?s3cret#s3cret",
                "https://a.test:8443/b//c",
            ),
            ("//me:s3cret@a.test", "//a.test"),
            ("/a//b@c?d=//s3cret", "/a//b@c"),
            ("", ""),
        ] {
            assert_eq!(redact_url(url), shown);
        }
    }
}
