//! Which responses are live streams, and where the first event of one ends.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, StatusCode};

use super::{Block, content_length};

static ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

/// The media types of streams that are not told by their suffix.
const OTHER_STREAMS: [&str; 5] = [
    "application/vnd.amazon.eventstream",
    "application/vnd.docker.multiplexed-stream",
    "application/vnd.docker.raw-stream",
    "application/cbor-seq",
    "multipart/x-mixed-replace",
];
/// How the media types end that have one JSON value on each line.
const JSON_LINES: [&str; 7] = [
    "ndjson",
    "jsonl",
    "jsonlines",
    "json-lines",
    "json-seq",
    "json-stream",
    "stream+json",
];

/// The events with which Anthropic's messages and OpenAI's responses begin.
const BEFORE_CONTENT: [&[u8]; 8] = [
    b"ping",
    b"message_start",
    b"content_block_start",
    b"response.created",
    b"response.queued",
    b"response.in_progress",
    b"response.output_item.added",
    b"response.content_part.added",
];
/// How OpenAI's chat completions begin.
const EMPTY_DELTA: &[u8] = br#""delta":{"role":"assistant","content":"""#;

/// The format of a response body that may go on for as long as the server likes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// Server-sent events.
    Events,
    /// The same from an LLM API, where only an event with content counts.
    Completion,
    /// One value on each line.
    Lines,
    Grpc,
    Other,
}

impl Stream {
    /// `None` if the headers do not show the body to be a stream.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
        let content_type =
            String::from_utf8_lossy(content_type.unwrap_or_default()).to_ascii_lowercase();
        let mut parts = content_type.split([';', ',']).map(str::trim);
        let name = parts.next()?;
        if name.starts_with("application/grpc") {
            return Some(Self::Grpc);
        }
        if name.starts_with("text/event-stream") {
            return Some(Self::Events);
        }
        if JSON_LINES.iter().any(|suffix| name.ends_with(suffix)) {
            return Some(Self::Lines);
        }
        // With this header, a server tells nginx not to hold its response back.
        let is_unbuffered = headers
            .get(&ACCEL_BUFFERING)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"no"));
        let is_stream = is_unbuffered
            || OTHER_STREAMS.contains(&name)
            || name.starts_with("application/connect+")
            || parts.any(|parameter| parameter.starts_with("stream="));
        is_stream.then_some(Self::Other)
    }

    /// The first event in `start`, once all of it has arrived.
    ///
    /// Blank lines, comments and fields without data are no event.
    pub(crate) fn first_event(self, start: &[u8]) -> Option<&[u8]> {
        match self {
            Self::Events | Self::Completion => {
                let counts = |block: &Block<'_>| {
                    let is_skipped = self == Self::Completion && precedes_content(*block);
                    (block.is_event() && !is_skipped) || is_error(*block)
                };
                // Without the blank line that ends it.
                Some(Block::all(start).find(counts)?.0.split_last()?.1)
            }
            Self::Lines => start
                .split_inclusive(|byte| *byte == b'\n')
                .find(|line| line.ends_with(b"\n") && !line.trim_ascii().is_empty()),
            Self::Grpc | Self::Other => (!start.is_empty()).then_some(start),
        }
    }

    /// Whether the stream opens with an event named `error`, or with `{"error": ...}`.
    pub(crate) fn opens_with_error(self, start: &[u8]) -> bool {
        let event = self.first_event(start).unwrap_or(start);
        match self {
            // The stream may have ended inside its first event.
            Self::Events | Self::Completion => is_error(Block(&[event, b"\n"].concat())),
            Self::Lines => is_json_error(event),
            Self::Grpc | Self::Other => false,
        }
    }
}

/// Whether a request asks for a stream that is served as plain JSON or text, as Kubernetes serves
/// a watch or a log that is followed.
pub(crate) fn asks_for_stream(path: &str, query: &str) -> bool {
    let is_on = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        matches!(name, "watch" | "follow") && value != "0" && !value.eq_ignore_ascii_case("false")
    };
    // The older form of a watch, such as `/api/v1/watch/pods`.
    let is_watch_path = path.starts_with("/api") && path.contains("/watch/");
    is_watch_path || (!query.is_empty() && query.split('&').any(is_on))
}

/// Whether a response is the stream that its request `has_asked` for.
pub(crate) fn is_watch(has_asked: bool, status: StatusCode, headers: &HeaderMap) -> bool {
    has_asked && status.is_success() && content_length(headers).is_none()
}

fn is_error(event: Block<'_>) -> bool {
    matches!(event.name(), Some(b"error" | b"response.failed")) || is_json_error(&event.data())
}

fn precedes_content(event: Block<'_>) -> bool {
    let is_role = || {
        let data = event.data();
        data.windows(EMPTY_DELTA.len())
            .any(|part| part == EMPTY_DELTA)
    };
    event
        .name()
        .map_or_else(is_role, |name| BEFORE_CONTENT.contains(&name))
}

/// Whether `json` is an object whose first member is an `error` with something in it.
fn is_json_error(json: &[u8]) -> bool {
    let tokens: [&[u8]; 3] = [b"{", b"\"error\"", b":"];
    let value = tokens
        .iter()
        .try_fold(json, |rest, token| rest.trim_ascii().strip_prefix(*token));
    match value.map(<[u8]>::trim_ascii) {
        Some([b'{', rest @ ..]) => !rest.trim_ascii().starts_with(b"}"),
        Some([b'"', rest @ ..]) => !rest.starts_with(b"\""),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_counts_once_it_has_ended() {
        for (stream, start, event) in [
            (Stream::Events, "data: 1\n", None),
            (Stream::Events, "data: 1\r\n", None),
            (Stream::Events, ": wait\n\n\n", None),
            (Stream::Events, ": wait\n\ndata: 1\n\nda", Some("data: 1\n")),
            (
                Stream::Events,
                "id: 1\r\ndata\r\n\r",
                Some("id: 1\r\ndata\r\n"),
            ),
            (Stream::Events, "data: 1\r\r", Some("data: 1\r")),
            (
                Stream::Events,
                "\u{feff}: wait\n\nretry: 5\n\nid: 1\n\n",
                None,
            ),
            (Stream::Events, "\u{feff}data: 1\n\n", Some("data: 1\n")),
            (Stream::Lines, "\r\n{}", None),
            (Stream::Lines, "\n{}\n{", Some("{}\n")),
            (Stream::Other, "", None),
            (Stream::Other, "{", Some("{")),
        ] {
            let found = stream.first_event(start.as_bytes());
            assert_eq!(found, event.map(str::as_bytes), "{start:?}");
        }
    }

    #[test]
    fn only_an_error_in_the_first_event_counts() {
        for (stream, start, is_error) in [
            (Stream::Events, "event: error\ndata: {}\n\n", true),
            (Stream::Events, ": hi\r\n\r\nevent:error\r\n\r\n", true),
            (
                Stream::Events,
                "data: { \"error\" : {\"code\":1}}\n\n",
                true,
            ),
            (Stream::Events, "\u{feff}event: error\ndata:\n\n", true),
            (Stream::Events, "retry: 5\n\nevent: error\ndata:\n\n", true),
            (
                Stream::Events,
                "data: {\ndata: \"error\": \"busy\"}\n\n",
                true,
            ),
            (
                Stream::Events,
                "data: [\ndata: {\"error\": \"busy\"}]\n\n",
                false,
            ),
            (Stream::Events, "event: errors\n\n", false),
            (Stream::Events, "data: event: error\n\n", false),
            (Stream::Events, "data: 1\n\nevent: error\n\n", false),
            (Stream::Lines, "{\"error\":\"busy\"}", true),
            (Stream::Lines, "{\"error\":null}\n", false),
            (Stream::Lines, "{\"error\":\"\"}\n", false),
            (Stream::Lines, "{\"error\":{ }}\n", false),
            (Stream::Other, "{\"error\":\"busy\"}", false),
        ] {
            let found = stream.opens_with_error(start.as_bytes());
            assert_eq!(found, is_error, "{start:?}");
        }
    }
}
