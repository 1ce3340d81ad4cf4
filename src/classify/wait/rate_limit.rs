//! The structured `RateLimit` field of the IETF's draft-ietf-httpapi-ratelimit-headers.

use std::time::Duration;

use http::HeaderMap;
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::header::{name, values};

/// What the field says of one quota.
pub(super) struct Item {
    pub(super) name: String,
    pub(super) remaining: Option<i64>,
    pub(super) reset: Option<Duration>,
}

pub(super) fn items(headers: &HeaderMap) -> impl Iterator<Item = Item> {
    values(headers, &name("ratelimit"))
        .filter_map(|line| from_list(line).or_else(|| from_dictionary(line)))
        .flatten()
}

/// `"burst";r=0;t=2, "daily";r=900;t=40000`, or with `a` and `w`, as has been proposed.
fn from_list(line: &str) -> Option<Vec<Item>> {
    let list: List = Parser::new(line).parse().ok()?;
    let read = |entry: &ListEntry| match entry {
        ListEntry::Item(entry) => {
            let either = |old, new| entry.params.get(old).or_else(|| entry.params.get(new));
            let name = (entry.bare_item.as_string().map(|name| name.as_str()))
                .or(entry.bare_item.as_token().map(|name| name.as_str()));
            Some(item(name, either("r", "a"), either("t", "w")))
        }
        ListEntry::InnerList(_) => None,
    };
    Some(list.iter().filter_map(read).collect())
}

/// `limit=100, remaining=0, reset=2`, from the seventh draft, which servers still send.
fn from_dictionary(line: &str) -> Option<Vec<Item>> {
    let dictionary: Dictionary = Parser::new(line).parse().ok()?;
    let member = |name| match dictionary.get(name)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    Some(vec![item(None, member("remaining"), member("reset"))])
}

fn item(name: Option<&str>, remaining: Option<&BareItem>, seconds: Option<&BareItem>) -> Item {
    let number = |item: Option<&BareItem>| Some(i64::from(item?.as_integer()?));
    Item {
        name: name.unwrap_or_default().to_owned(),
        remaining: number(remaining),
        reset: number(seconds)
            .and_then(|seconds| u64::try_from(seconds).ok())
            .map(Duration::from_secs),
    }
}
