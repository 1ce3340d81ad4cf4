//! The structured `RateLimit` field of the IETF's draft-ietf-httpapi-ratelimit-headers.

use std::time::Duration;

use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

/// The longest time until a quota with nothing left is restored.
pub(super) fn wait<'a>(lines: impl Iterator<Item = &'a str>) -> Option<Duration> {
    lines
        .filter_map(|line| from_list(line).or_else(|| from_dictionary(line)))
        .max()
}

/// `"burst";r=0;t=2, "daily";r=900;t=40000`
fn from_list(line: &str) -> Option<Duration> {
    let list: List = Parser::new(line).parse().ok()?;
    let quota = |entry: &ListEntry| match entry {
        ListEntry::Item(item) => spent(item.params.get("r"), item.params.get("t")),
        ListEntry::InnerList(_) => None,
    };
    list.iter().filter_map(quota).max()
}

/// `limit=100, remaining=0, reset=2`, from the seventh draft, which servers still send.
fn from_dictionary(line: &str) -> Option<Duration> {
    let dictionary: Dictionary = Parser::new(line).parse().ok()?;
    let member = |name| match dictionary.get(name)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    spent(member("remaining"), member("reset"))
}

fn spent(remaining: Option<&BareItem>, seconds: Option<&BareItem>) -> Option<Duration> {
    let count = |item: Option<&BareItem>| u64::try_from(i64::from(item?.as_integer()?)).ok();
    count(seconds)
        .filter(|_| count(remaining) == Some(0))
        .map(Duration::from_secs)
}
