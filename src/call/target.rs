//! Where a call goes: as text for events, and as a key for the budget.

use http::Method;
use http::header::HOST;

use crate::head::RequestHead;
use crate::policy::Key;

const CAPACITY: usize = 96;

/// The part of a request that may be logged. Inline, so that keeping it costs no allocation.
#[derive(Clone)]
pub(crate) struct Target {
    method: Option<Method>,
    text: [u8; CAPACITY],
    path_start: u8,
    end: u8,
    is_foreign: bool,
}

impl Target {
    /// The target of an operation that is not HTTP.
    pub(super) const NONE: Self =
        Self { method: None, text: [0; CAPACITY], path_start: 0, end: 0, is_foreign: false };

    #[inline]
    pub(super) fn new(head: &RequestHead<'_>) -> Self {
        let is_foreign = !matches!(head.uri.scheme, "" | "http" | "https");
        let mut target = Self { method: Some(head.method.clone()), is_foreign, ..Self::NONE };
        target.push(head.authority());
        target.path_start = target.end;
        target.push(head.path());
        target
    }

    pub(crate) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    pub(crate) fn authority(&self) -> &str {
        whole_characters(&self.text[..self.path_start.into()])
    }

    pub(crate) fn path(&self) -> &str {
        whole_characters(&self.text[self.path_start.into()..self.end.into()])
    }

    pub(super) fn host_and_port(&self) -> (&str, Option<u16>) {
        let authority = self.authority();
        let split = authority
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
        split.unwrap_or((authority, None))
    }

    /// Whether the URI's scheme is neither `http` nor `https`.
    pub(super) fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    #[inline]
    fn push(&mut self, text: &str) {
        let room = &mut self.text[self.end.into()..];
        let count = room.len().min(text.len());
        room[..count].copy_from_slice(&text.as_bytes()[..count]);
        self.end += count as u8;
    }
}

/// The key of the URI's origin (RFC 6454), or else of the `Host` header.
#[inline]
pub(super) fn origin(head: &RequestHead<'_>) -> Option<Key> {
    let authority = match head.authority() {
        "" => head.headers.get(HOST)?.as_bytes(),
        authority => authority.as_bytes(),
    };
    let is_secure = head.uri.scheme == "https";
    let default_port: &[u8] = if is_secure { b":443" } else { b":80" };
    let authority = authority.strip_suffix(default_port).unwrap_or(authority);
    Some(if authority.iter().any(u8::is_ascii_uppercase) {
        Key::of(&(is_secure, &authority.to_ascii_lowercase()[..]))
    } else {
        Key::of(&(is_secure, authority))
    })
}

fn whole_characters(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Outgoing;

    fn get(uri: &str) -> http::Request<()> {
        http::Request::get(uri).body(()).unwrap()
    }

    #[test]
    fn a_target_has_no_secrets_and_is_cut_between_characters() {
        let target = Target::new(&get("https://me:s3cret@[::1]:8443/a?s3cret").head());
        assert_eq!((target.host_and_port(), target.path()), (("[::1]", Some(8443)), "/a"));
        let long = Target::new(&get(&format!("http://[::1]/a{}", "é".repeat(60))).head());
        assert_eq!((long.host_and_port(), long.path().len()), (("[::1]", None), 90));
    }

    #[test]
    fn spellings_of_one_origin_share_a_key() {
        let key = |uri| origin(&get(uri).head());
        assert_eq!(key("https://API.test:443/a"), key("https://me@api.test/b"));
        assert_ne!(key("https://api.test"), key("http://api.test"));
        assert_ne!(key("http://api.test:443"), key("http://api.test"));
        assert_eq!(key("/a"), None);
        let mut by_host = http::Request::get("/a").header(HOST, "api.test:80").body(()).unwrap();
        assert_eq!(origin(&by_host.head()), key("http://api.test"));
    }
}
