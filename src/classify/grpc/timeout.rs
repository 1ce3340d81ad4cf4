//! The `grpc-timeout` header.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

const HEADER: HeaderName = HeaderName::from_static("grpc-timeout");

const MAX_DIGITS: u32 = 8;

/// Each unit's letter and nanoseconds, finest first.
const UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

/// A value that cannot be read counts as absent.
pub(crate) fn read(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(HEADER)?.to_str().ok()?;
    let (digits, unit) = UNITS
        .iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, *unit)))?;
    let is_valid =
        digits.len() <= MAX_DIGITS as usize && digits.bytes().all(|digit| digit.is_ascii_digit());
    Duration::from_nanos(unit).checked_mul(digits.parse().ok().filter(|_| is_valid)?)
}

/// Rounds up, so that the client's or the server's timer never fires before ours.
pub(crate) fn write(headers: &mut HeaderMap, left: Duration) {
    let in_unit =
        |(letter, unit): &(char, u64)| (left.as_nanos().div_ceil((*unit).into()), *letter);
    let limit = 10u128.pow(MAX_DIGITS);
    let (count, letter) = UNITS
        .iter()
        .map(in_unit)
        .find(|(count, _)| *count < limit)
        .unwrap_or((limit - 1, 'H'));
    if read(headers) != Some(left)
        && let Ok(value) = format!("{count}{letter}").try_into()
    {
        // In a full map the header stays as it was, and our own timer still holds.
        let _ = headers.try_insert(HEADER, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check, headers};

    #[test]
    fn only_whole_values_are_read() {
        let millis =
            |text| read(&headers(&format!("grpc-timeout: {text}"))).map(|span| span.as_millis());
        let good = [
            "2H",
            "2M",
            "2S",
            "2m",
            "2000u",
            "99999999n",
            "0n",
            "99999999H",
        ]
        .map(millis);
        assert_eq!(
            good,
            [7_200_000, 120_000, 2_000, 2, 2, 99, 0, 359_999_996_400_000].map(Some)
        );
        assert_eq!(
            [
                "",
                "S",
                "5",
                "5s",
                "-5S",
                "+5S",
                "1.5S",
                "123456789n",
                "5 S"
            ]
            .map(millis),
            [None; 9]
        );
    }

    #[test]
    fn what_is_written_is_never_less_and_hardly_more() {
        check((0u32..64, 1u64..u64::MAX), |(shift, nanos)| {
            let (mut headers, left) = (HeaderMap::new(), Duration::from_nanos(nanos >> shift));
            write(&mut headers, left);
            let written = read(&headers).unwrap();
            assert!(left <= written && written - left <= left / 99_999);
        });
    }
}
