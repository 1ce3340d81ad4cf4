//! Durations written as numbers. They saturate, so that too many digits read as too long a wait.

use std::time::Duration;

/// The length of a unit, in nanoseconds.
pub(crate) type Unit = u64;

pub(crate) const MILLISECOND: Unit = 1_000_000;
pub(crate) const SECOND: Unit = 1_000 * MILLISECOND;

/// Digits with at most one decimal point, such as `2`, `0.503` or `.5`. Rounds up: never early.
pub(crate) fn decimal(text: &str, unit: Unit) -> Option<Duration> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
    if digits.peek().is_none() || !digits.all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let unit = u128::from(unit);
    let worth = |digit: u8| u128::from(digit - b'0') * unit;
    let whole = whole.bytes().fold(0, |sum: u128, digit| {
        sum.saturating_mul(10).saturating_add(worth(digit))
    });
    let fraction = fraction
        .bytes()
        .rfold(0, |sum: u128, digit| (sum + worth(digit)).div_ceil(10));

    let (nanos, second) = (whole.saturating_add(fraction), u128::from(SECOND));
    let exact =
        u64::try_from(nanos / second).map(|secs| Duration::new(secs, (nanos % second) as u32));
    Some(exact.unwrap_or(Duration::MAX))
}

/// Numbers with units, as Go prints them: `370ms`, `1m30s`, `1.5h`.
///
/// humantime reads these too, but rejects what overflows, and that would lose the wait.
pub(super) fn with_units(text: &str) -> Option<Duration> {
    let (mut rest, mut total) = (text, None);
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic())?);
        let (unit, tail) = tail.split_at(
            tail.find(|c: char| !c.is_ascii_alphabetic())
                .unwrap_or(tail.len()),
        );
        let unit = match unit {
            "ns" => 1,
            "us" => 1_000,
            "ms" => MILLISECOND,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3_600 * SECOND,
            "d" => 86_400 * SECOND,
            _ => return None,
        };
        total = Some(decimal(number.trim(), unit)?.saturating_add(total.unwrap_or_default()));
        rest = tail;
    }
    total
}
