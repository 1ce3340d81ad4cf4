//! The `grpc-timeout` header.

use std::num::NonZeroU8;
use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::types::set_header;

static HEADER: HeaderName = HeaderName::from_static("grpc-timeout");

const MAX_DIGITS: u32 = 8;

/// Each unit's letter and nanoseconds, finest first.
const UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

/// Timers are no finer than this.
const TOLERANCE: Duration = Duration::from_millis(1);

/// A value of the header: a count, and the place of its unit in [`UNITS`], from 1.
#[derive(Clone, Copy)]
pub(crate) struct Stated(u32, NonZeroU8);

impl Stated {
    /// A value that cannot be read counts as absent.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let (letter, digits) = headers.get(&HEADER)?.as_bytes().split_last()?;
        let unit = UNITS.iter().position(|(other, _)| other == letter)?;
        let unit = NonZeroU8::MIN.saturating_add(unit as u8);
        let is_valid = (1..=MAX_DIGITS as usize).contains(&digits.len())
            && digits.iter().all(u8::is_ascii_digit);
        let count = |count: u32, digit: &u8| count * 10 + u32::from(digit - b'0');
        is_valid.then(|| Self(digits.iter().fold(0, count), unit))
    }

    pub(crate) fn span(self) -> Duration {
        Duration::from_nanos(UNITS[usize::from(self.1.get() - 1)].1) * self.0
    }
}

pub(crate) fn read(headers: &HeaderMap) -> Option<Duration> {
    Stated::of(headers).map(Stated::span)
}

/// Rounds up, so that the client's or the server's timer never fires before ours. If what is
/// `stated` is less than a millisecond too long, it is left as it is.
pub(crate) fn write(headers: &mut HeaderMap, stated: Option<Stated>, left: Duration) {
    let excess = stated.and_then(|stated| stated.span().checked_sub(left));
    if excess.is_some_and(|excess| excess < TOLERANCE) {
        return;
    }
    let limit = 10u32.pow(MAX_DIGITS);
    let finest = UNITS.iter().find_map(|(letter, unit)| {
        let count = u32::try_from(left.as_nanos().div_ceil((*unit).into())).ok()?;
        (count < limit).then_some((count, *letter))
    });
    let (count, letter) = finest.unwrap_or((limit - 1, b'H'));
    // The protocol asks for a positive number.
    if let Ok(value) = format!("{}{}", count.max(1), char::from(letter)).try_into() {
        // If that fails, our own timer still holds.
        set_header(headers, &HEADER, value);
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
    fn a_header_stays_only_if_it_is_less_than_a_millisecond_too_long() {
        let after_writing = |micros| {
            let mut headers = headers("grpc-timeout: 5S");
            let stated = Stated::of(&headers);
            write(&mut headers, stated, Duration::from_micros(micros));
            headers[&HEADER].clone()
        };
        assert_eq!(
            [5_000_001, 5_000_000, 4_999_001, 4_999_000].map(after_writing),
            ["5000001u", "5S", "5S", "4999000u"]
        );
    }

    #[test]
    fn what_is_written_is_never_less_and_hardly_more() {
        check((0u32..64, 1u64..u64::MAX), |(shift, nanos)| {
            let (mut headers, left) = (
                HeaderMap::new(),
                Duration::from_nanos((nanos >> shift).max(1)),
            );
            write(&mut headers, None, left);
            let written = read(&headers).unwrap();
            assert!(left <= written && written - left <= left / 99_999);
        });
    }
}
