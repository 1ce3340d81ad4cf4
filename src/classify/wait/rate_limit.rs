//! The structured `RateLimit` field of the IETF's draft-ietf-httpapi-ratelimit-headers.

use std::time::Duration;

use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::Quota;

pub(super) fn quotas<'a>(lines: impl Iterator<Item = &'a str>) -> impl Iterator<Item = Quota> {
    lines
        .filter_map(|line| from_list(line).or_else(|| from_dictionary(line)))
        .flatten()
}

/// `"burst";r=0;t=2, "daily";r=900;t=40000`, or with `a` and `w`, as has been proposed.
fn from_list(line: &str) -> Option<Vec<Quota>> {
    let list: List = Parser::new(line).parse().ok()?;
    let read = |entry: &ListEntry| match entry {
        ListEntry::Item(item) => {
            let either = |old, new| item.params.get(old).or_else(|| item.params.get(new));
            Some(quota(either("r", "a"), either("t", "w")))
        }
        ListEntry::InnerList(_) => None,
    };
    Some(list.iter().filter_map(read).collect())
}

/// `limit=100, remaining=0, reset=2`, from the seventh draft, which servers still send.
fn from_dictionary(line: &str) -> Option<Vec<Quota>> {
    let dictionary: Dictionary = Parser::new(line).parse().ok()?;
    let member = |name| match dictionary.get(name)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    Some(vec![quota(member("remaining"), member("reset"))])
}

fn quota(remaining: Option<&BareItem>, seconds: Option<&BareItem>) -> Quota {
    let number = |item: Option<&BareItem>| Some(i64::from(item?.as_integer()?));
    Quota {
        reset: number(seconds)
            .and_then(|seconds| u64::try_from(seconds).ok())
            .map(Duration::from_secs),
        is_spent: number(remaining).map(|count| count <= 0),
    }
}
