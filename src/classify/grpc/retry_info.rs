//! The waits that a gRPC server can name: pushback, and `google.rpc.RetryInfo`.
//!
//! Reading five protobuf fields by hand keeps prost out of the default dependencies.

use std::iter;
use std::time::Duration;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::{HeaderMap, HeaderName};

use crate::classify::Wait;

pub(crate) const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");

pub(crate) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(crate) fn wait(headers: &HeaderMap) -> Option<Wait> {
    pushback(headers).or_else(|| retry_delay(&details(headers)?).map(Wait::AtLeast))
}

pub(crate) fn details(headers: &HeaderMap) -> Option<Vec<u8>> {
    BASE64.decode(headers.get(DETAILS)?).ok()
}

/// Negative, unreadable or repeated, it says not to retry.
fn pushback(headers: &HeaderMap) -> Option<Wait> {
    let mut values = headers.get_all(PUSHBACK).iter();
    let text = values.next()?.to_str().unwrap_or_default();
    let millis = u64::try_from(text.parse::<i32>().unwrap_or(-1)).ok();
    let wait = millis
        .filter(|_| values.next().is_none())
        .map(Duration::from_millis);
    Some(wait.map_or(Wait::Never, Wait::Exactly))
}

/// `Status.details[] -> Any.value -> RetryInfo.retry_delay`. Of several, the longest wins.
fn retry_delay(status: &[u8]) -> Option<Duration> {
    let delay = |any: &[u8]| {
        let type_url = nested(any, 1).last()?;
        let retry_info = nested(any, 2)
            .last()
            .filter(|_| type_url.ends_with(b"/google.rpc.RetryInfo"))?;
        duration(nested(retry_info, 1).last()?)
    };
    nested(status, 3).filter_map(delay).max()
}

fn duration(message: &[u8]) -> Option<Duration> {
    let number = |wanted| {
        let numbers = fields(message).filter_map(|field| match field {
            (tag, Value::Number(number)) if tag == wanted => Some(number),
            _ => None,
        });
        numbers.last().unwrap_or(0)
    };
    let (seconds, nanos) = (number(1), number(2));
    let is_valid = i64::try_from(seconds).is_ok() && nanos < 1_000_000_000;
    is_valid.then(|| Duration::from_secs(seconds) + Duration::from_nanos(nanos))
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Fixed,
}

fn nested(message: &[u8], wanted: u64) -> impl Iterator<Item = &[u8]> {
    fields(message).filter_map(move |field| match field {
        (tag, Value::Bytes(bytes)) if tag == wanted => Some(bytes),
        _ => None,
    })
}

/// The fields of a message, up to the first that is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u64, Value<'_>)> {
    let next = move || {
        let key = varint(&mut rest)?;
        let value = match key % 8 {
            0 => Value::Number(varint(&mut rest)?),
            1 => rest.split_off(..8).map(|_| Value::Fixed)?,
            2 => {
                let length = usize::try_from(varint(&mut rest)?).ok()?;
                Value::Bytes(rest.split_off(..length)?)
            }
            5 => rest.split_off(..4).map(|_| Value::Fixed)?,
            _ => return None,
        };
        Some((key / 8, value))
    };
    iter::from_fn(next).fuse()
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let last = rest.iter().take(10).position(|byte| *byte < 0x80)?;
    let bytes = rest.split_off(..=last)?;
    let add = |number, byte: &u8| number << 7 | u64::from(byte & 0x7f);
    Some(bytes.iter().rfold(0, add))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tonic_types::{ErrorDetails, StatusExt};

    use super::*;
    use crate::testing::{check, headers};

    #[test]
    fn pushback_is_one_number_or_a_refusal() {
        let read = |text: &str| wait(&headers(&text.replace('=', "grpc-retry-pushback-ms: ")));
        let exactly = |millis| Some(Wait::Exactly(Duration::from_millis(millis)));
        assert_eq!(
            ["", "=0", "=2147483647"].map(read),
            [None, exactly(0), exactly(2_147_483_647)]
        );
        assert_eq!(
            ["=-1", "=", "=1.5", "=2147483648", "=1\n=1", "=1, 1"].map(read),
            [Some(Wait::Never); 6]
        );
    }

    #[test]
    fn it_reads_what_tonic_types_writes_and_nothing_from_a_damaged_detail() {
        check(
            (
                0..300_000_000_000u64,
                0..1_000_000_000u32,
                any::<prop::sample::Index>(),
                any::<u8>(),
            ),
            |(secs, nanos, index, byte)| {
                let delay = Duration::new(secs, nanos);
                let mut details = ErrorDetails::with_retry_info(Some(delay));
                details.set_debug_info(vec!["frame".into()], "detail");
                let status =
                    tonic::Status::with_error_details(tonic::Code::Unavailable, "busy", details);
                let mut bytes = status.details().to_vec();
                assert_eq!(retry_delay(&bytes), Some(delay));

                // RetryInfo is the first detail. A cut before its end loses it, and any other does not.
                let end = 1
                    + (0..bytes.len())
                        .rfind(|end| retry_delay(&bytes[..*end]).is_none())
                        .unwrap();
                let any = nested(&bytes, 3).next().unwrap();
                assert_eq!(bytes[..end].as_ptr_range().end, any.as_ptr_range().end);
                let cut = index.index(bytes.len());
                assert_eq!(retry_delay(&bytes[..cut]), (cut >= end).then_some(delay));

                // A changed byte of the type's name makes it some other detail.
                let name = bytes
                    .windows(9)
                    .position(|text| text == b"RetryInfo")
                    .unwrap();
                let is_same = std::mem::replace(&mut bytes[name + index.index(9)], byte) == byte;
                assert_eq!(retry_delay(&bytes), is_same.then_some(delay));
            },
        );
    }

    #[test]
    fn a_duration_that_is_negative_or_malformed_is_absent() {
        let minus_one = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01];
        let one_billion = [0x80, 0x94, 0xeb, 0xdc, 0x03];
        assert_eq!(duration(&[0x08, 2, 0x10, 5]), Some(Duration::new(2, 5)));
        assert_eq!(duration(&[&[0x08][..], &minus_one].concat()), None);
        assert_eq!(duration(&[&[0x10][..], &minus_one].concat()), None);
        assert_eq!(duration(&[&[0x10][..], &one_billion].concat()), None);
    }

    #[test]
    fn pushback_is_read_whole_and_within_31_bits() {
        check(
            (-1_000_000_000..4_000_000_000i64, r"|ms|\.0|,1"),
            |(millis, junk)| {
                let is_valid = (0..1 << 31).contains(&millis) && junk.is_empty();
                let exactly = Wait::Exactly(Duration::from_millis(millis.unsigned_abs()));
                assert_eq!(
                    wait(&headers(&format!("grpc-retry-pushback-ms: {millis}{junk}"))),
                    Some(if is_valid { exactly } else { Wait::Never })
                );
            },
        );
    }
}
