//! What makes two responses parts of one representation (RFC 9110, sections 8.8, 13.1.5 and 14).

use std::ops::Range;
use std::time::Duration;

use http::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, DATE, ETAG, IF_RANGE,
    LAST_MODIFIED, RANGE,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

/// A date is a strong validator only if the object was this old when it was sent. The RFC asks for
/// one second if both come from the same clock, and we cannot know that they do.
const MIN_AGE: Duration = Duration::from_secs(60);

/// The version of the object that a download began with, and the bytes of it that are still due.
#[derive(Debug)]
pub(crate) struct ObjectVersion {
    validator: (HeaderName, HeaderValue),
    encoding: Vec<HeaderValue>,
    total: Option<u64>,
    end: u64,
}

impl ObjectVersion {
    /// `None` if the rest of this response could not be asked for safely.
    pub(crate) fn of(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        // A layer that decompresses removes the length, and its offsets are not the server's.
        let length = content_length(headers)?;
        let (end, total) = match status {
            StatusCode::OK => (length, Some(length)),
            StatusCode::PARTIAL_CONTENT => {
                content_range(headers).map(|(range, total)| (range.end, total))?
            }
            _ => return None,
        };
        Some(Self {
            validator: validator(headers)?,
            encoding: encoding(headers),
            total,
            end,
        })
    }

    /// The headers that ask for the last `left` bytes.
    pub(crate) fn range_headers(&self, left: u64) -> Option<[(HeaderName, HeaderValue); 2]> {
        let last = if self.total == Some(self.end) {
            String::new()
        } else {
            (self.end - 1).to_string()
        };
        let range = format!("bytes={}-{last}", self.end - left)
            .try_into()
            .ok()?;
        Some([(RANGE, range), (IF_RANGE, self.validator.1.clone())])
    }

    /// How many of the last `left` bytes this answer holds, or why it must not be appended.
    pub(crate) fn check(
        &self,
        left: u64,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Result<u64, &'static str> {
        if status != StatusCode::PARTIAL_CONTENT {
            return Err("the object has changed, or the server will not send part of it");
        }
        let (range, total) =
            content_range(headers).ok_or("the server's answer is not one range of bytes")?;
        let (name, validator) = &self.validator;
        let totals_differ = total.zip(self.total).is_some_and(|(new, old)| new != old);
        if only(headers, name) != Some(validator)
            || totals_differ
            || encoding(headers) != self.encoding
        {
            return Err("the object has changed, or the server does not say that it is the same");
        }
        if range.start != self.end - left || range.end > self.end {
            return Err("the server sent another range than was asked for");
        }
        Ok(range.end - range.start)
    }
}

/// `Content-Length`, which may be repeated if the values agree.
pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    let values = headers.get_all(CONTENT_LENGTH).iter();
    let mut lengths = values
        .flat_map(|value| value.to_str().unwrap_or_default().split(','))
        .map(number);
    lengths
        .next()?
        .filter(|first| lengths.all(|other| other == Some(*first)))
}

/// The range and the total, if they agree with each other and with `Content-Length`.
fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, Option<u64>)> {
    let content_type = headers
        .get(CONTENT_TYPE)
        .map(|value| value.as_bytes().to_ascii_lowercase());
    if content_type.is_some_and(|value| value.starts_with(b"multipart/byteranges")) {
        return None;
    }
    let (unit, rest) = only(headers, &CONTENT_RANGE)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    let (range, total) = rest.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = number(first)?..number(last)?.checked_add(1)?;
    let total = if total == "*" {
        None
    } else {
        Some(number(total)?)
    };
    let is_valid = unit.eq_ignore_ascii_case("bytes")
        && !range.is_empty()
        && total.is_none_or(|total| range.end <= total)
        && (!headers.contains_key(CONTENT_LENGTH)
            || content_length(headers) == Some(range.end - range.start));
    is_valid.then_some((range, total))
}

fn validator(headers: &HeaderMap) -> Option<(HeaderName, HeaderValue)> {
    if headers.contains_key(ETAG) {
        let is_strong = |tag: &&HeaderValue| matches!(tag.as_bytes(), [b'"', _, .., b'"']);
        return Some((ETAG, only(headers, &ETAG).filter(is_strong)?.clone()));
    }
    let time = |name| httpdate::parse_http_date(only(headers, &name)?.to_str().ok()?).ok();
    let age = time(DATE)?.duration_since(time(LAST_MODIFIED)?).ok()?;
    Some((
        LAST_MODIFIED,
        only(headers, &LAST_MODIFIED)
            .filter(|_| age >= MIN_AGE)?
            .clone(),
    ))
}

fn encoding(headers: &HeaderMap) -> Vec<HeaderValue> {
    headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .filter(|name| *name != "identity")
        .cloned()
        .collect()
}

/// A header's value, unless it has several that differ.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let mut values = headers.get_all(name).iter();
    values
        .next()
        .filter(|first| values.all(|other| other == *first))
}

fn number(text: &str) -> Option<u64> {
    Some(text.trim())
        .filter(|text| !text.starts_with('+'))?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{check, headers};

    fn version(fields: &str) -> Option<ObjectVersion> {
        ObjectVersion::of(
            StatusCode::OK,
            &headers(&format!("content-length: 100\n{fields}")),
        )
    }

    #[test]
    fn only_a_strong_validator_will_do() {
        let dated = |time| {
            format!(
                "date: Sun, 06 Nov 1994 08:01:00 GMT\nlast-modified: Sun, 06 Nov 1994 {time} GMT"
            )
        };
        assert!(version("etag: \"a\"").is_some() && version(&dated("08:00:00")).is_some());
        let weak_beside_a_date = format!("etag: W/\"a\"\n{}", dated("08:00:00"));
        for fields in [
            "",
            "etag: a",
            "etag: \"\"",
            "etag: \"a\"\netag: \"b\"",
            &dated("08:00:01"),
            &weak_beside_a_date,
        ] {
            assert!(version(fields).is_none(), "{fields}");
        }
    }

    #[test]
    fn an_answer_is_appended_only_where_it_belongs() {
        let version = version("etag: \"a\"").unwrap();
        let numbers = (
            39..42u64,
            38..102u64,
            99..102u64,
            "(bytes|Bytes|items) ",
            "|\\+|-|x",
        );
        check(numbers, |(first, last, total, unit, junk)| {
            let fields = headers(&format!(
                "etag: \"a\"\ncontent-range: {unit}{first}-{junk}{last}/{total}"
            ));
            let belongs = first == 40
                && (40..100).contains(&last)
                && total == 100
                && unit != "items "
                && junk.is_empty();
            assert_eq!(
                version.check(60, StatusCode::PARTIAL_CONTENT, &fields).ok(),
                belongs.then(|| last - 39)
            );
        });
        check(any::<u64>(), |last| {
            let fields = headers(&format!(
                "etag: \"a\"\ncontent-range: bytes 40-{}/*",
                last | 128
            ));
            assert!(
                version
                    .check(60, StatusCode::PARTIAL_CONTENT, &fields)
                    .is_err()
            );
        });
    }

    #[test]
    fn a_repeated_length_counts_only_if_all_its_values_agree() {
        let joint = ",| , |\ncontent-length: ";
        check(
            (any::<u64>(), joint, 0..2u64, r"|\+|-|x"),
            |(first, joint, flip, junk)| {
                let fields = headers(&format!(
                    "content-length: {first}{joint}{junk}{}",
                    first ^ flip
                ));
                assert_eq!(
                    content_length(&fields),
                    (flip == 0 && junk.is_empty()).then_some(first)
                );
            },
        );
    }
}
