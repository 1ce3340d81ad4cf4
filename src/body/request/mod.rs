//! How each type of request body is sent again.

mod buffer;
#[cfg(not(target_os = "unknown"))]
mod file;
mod progress;
mod reopen;
mod replay;
mod shared;

use std::io;

use bytes::{Buf, Bytes};
use http_body::Body;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};
use tower::BoxError;

pub(crate) use self::progress::Progress;
use self::reopen::Reopen;
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
pub(crate) use self::replay::BodyCopier;
use self::replay::Kind;
pub use self::replay::ReplayBody;
use self::shared::ReplayHandle;
pub(crate) use self::shared::{UploadHandle, UploadStatus};
use crate::policy::{Replay, Rules};

/// A `String` or `Vec` above this size is copied only for a request that is likely to be sent again.
const MAX_CHEAP_COPY: usize = 64 << 10;

/// A request body that the layer can send again.
///
/// It is implemented for `Empty`, `Full` and `String`, for boxed bodies whose error can carry an
/// [`io::Error`], and, with their features, for the bodies of axum, tonic and reqwest. Any other
/// body goes through [`ReplayBody::new`]. `Clone` is not enough, because the clones of some bodies
/// share their read position.
///
/// ```
/// use tower_safe_retry::{BodySource, RetryBody};
///
/// #[derive(Clone)]
/// struct Json(String);
///
/// impl RetryBody for Json {
///     fn source(&self) -> BodySource<Self> {
///         BodySource::copied(|body| Some(body.clone()))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "a body of type `{Self}` cannot be sent again: wrap it in `ReplayBody::new`",
    note = "`tower_safe_retry::ReplayBody` is then the client's body type",
    note = "for the bodies of axum, tonic and reqwest, turn on the feature `axum-0_8`, `tonic-0_14`, `reqwest-0_13` or `reqwest-0_12`",
    note = "if the client's body type is fixed, as kube's is, use `FixedBodyLayer`"
)]
pub trait RetryBody: Sized {
    /// Says how to get this body for each attempt.
    fn source(&self) -> BodySource<Self>;
}

/// The way to get a request body again. See [`RetryBody`].
pub struct BodySource<B> {
    source: Source<B>,
    /// The length of a body in memory that is not converted, or else zero.
    length: usize,
}

type Copy<B> = fn(&B) -> Option<B>;
type Wrap<B> = fn(ReplayBody) -> B;

enum Source<B> {
    Copied(Copy<B>),
    /// Bytes that the body owns, so that cloning it copies them.
    Owned(fn(&B) -> &[u8], Wrap<B>),
    /// A stream that has ended already. Wrapping it for the first attempt would cost a box.
    Empty(Wrap<B>),
    Converted(fn(B) -> ReplayBody, Wrap<B>),
}

impl<B> BodySource<B> {
    /// A body in memory. Each `copy` must yield the same bytes, whatever is done to the others.
    ///
    /// If `copy` gives `None`, the request is sent but not retried. Give a large body a
    /// `Content-Length` header, so that the default timeouts allow for its size.
    pub fn copied(copy: fn(&B) -> Option<B>) -> Self {
        Self::new(Source::Copied(copy), 0)
    }

    /// A stream, recorded as it is sent. `wrap` makes a `B` of each attempt's reader.
    pub fn streamed(body: &B, wrap: fn(ReplayBody) -> B) -> Self
    where
        B: Body<Error: Into<BoxError>> + Send + 'static,
    {
        if body.is_end_stream() {
            Self::new(Source::Empty(wrap), 0)
        } else {
            Self::converted(ReplayBody::new, wrap)
        }
    }

    /// Lets the default timeouts allow for a body in memory of this length.
    pub(crate) fn with_length(self, length: usize) -> Self {
        Self { length, ..self }
    }

    /// A body that `unwrap` may turn into bytes as well as into a stream.
    pub(crate) fn converted(unwrap: fn(B) -> ReplayBody, wrap: Wrap<B>) -> Self {
        Self::new(Source::Converted(unwrap, wrap), 0)
    }

    fn new(source: Source<B>, length: usize) -> Self {
        Self { source, length }
    }

    pub(crate) fn is_converted(&self) -> bool {
        matches!(self.source, Source::Converted(..))
    }

    /// The upload of a body that is not converted.
    pub(crate) fn upload(&self) -> Upload {
        Upload::InMemory(self.length as u64)
    }

    /// Saves a body that is not converted, as far as the `rules` ask for that.
    pub(crate) fn save(&self, body: &B, rules: &Rules) -> Option<SavedBody<B>> {
        Some(SavedBody(match (&self.source, rules.replay) {
            (Source::Converted(..), _) | (_, Replay::Never) => return None,
            (&Source::Copied(copy), _) => Saved::Copied(copy(body)?, copy),
            (&Source::Empty(wrap), _) => Saved::Whole(Bytes::new(), wrap),
            (&Source::Owned(view, wrap), replay) => match view(body) {
                bytes if replay == Replay::IfCheap && bytes.len() > MAX_CHEAP_COPY => return None,
                bytes => Saved::Whole(Bytes::copy_from_slice(bytes), wrap),
            },
        }))
    }

    /// Returns the first attempt's body, and fills in `saved` as far as the `rules` ask for that.
    ///
    /// Without `upload`, a stream is left alone. With it, a stream gets an [`UploadHandle`] even
    /// when it is not recorded, because the call needs its progress and its error.
    pub(crate) fn convert(
        &self,
        body: B,
        rules: &Rules,
        saved: &mut Option<SavedBody<B>>,
        upload: Option<&mut Upload>,
    ) -> B {
        let Source::Converted(unwrap, wrap) = self.source else {
            return body;
        };
        let (body, upload) = match (unwrap(body).into_bytes(), upload) {
            (Ok(bytes), upload) => {
                if let Some(upload) = upload {
                    *upload = Upload::InMemory(bytes.len() as u64);
                }
                *saved = (rules.replay != Replay::Never)
                    .then(|| SavedBody(Saved::Whole(bytes.clone(), wrap)));
                return wrap(bytes.into());
            }
            (Err(stream), None) => return wrap(stream),
            (Err(stream), Some(upload)) => (stream, upload),
        };
        let (reader, reopen) = body.into_unread();
        *upload = Upload::Streamed(reader.watch());
        *saved = (rules.replay != Replay::Never).then(|| {
            SavedBody(match reopen.clone() {
                Some(reopen) => Saved::Reopened(reopen, wrap),
                None => Saved::Recorded(reader.buffer(rules.replay_memory()), wrap),
            })
        });
        wrap(ReplayBody(Kind::Stream(reader, reopen)))
    }
}

opaque_debug!(BodySource<B>);

/// The body of one attempt, as its call sees it.
pub(crate) enum Upload {
    /// This many bytes, or zero if the length is unknown.
    InMemory(u64),
    Streamed(UploadHandle),
}

/// What a call keeps in order to send its body again.
pub(crate) struct SavedBody<B>(Saved<B>);

enum Saved<B> {
    Copied(B, Copy<B>),
    Whole(Bytes, Wrap<B>),
    Recorded(ReplayHandle, Wrap<B>),
    Reopened(Reopen, Wrap<B>),
}

impl<B> SavedBody<B> {
    pub(crate) fn is_replayable(&self) -> bool {
        match &self.0 {
            Saved::Recorded(recording, _) => recording.is_replayable(),
            _ => true,
        }
    }

    pub(crate) fn body(&self) -> Option<(B, Option<UploadHandle>)> {
        let (reader, reopen, wrap) = match &self.0 {
            Saved::Copied(body, copy) => return Some((copy(body)?, None)),
            Saved::Whole(bytes, wrap) => return Some((wrap(bytes.clone().into()), None)),
            Saved::Recorded(recording, wrap) => (recording.reader()?, None, wrap),
            Saved::Reopened(reopen, wrap) => (reopen.reader(), Some(reopen.clone()), wrap),
        };
        let handle = reader.watch();
        Some((wrap(ReplayBody(Kind::Stream(reader, reopen))), Some(handle)))
    }
}

impl RetryBody for ReplayBody {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, |body| body)
    }
}

impl<D> RetryBody for Empty<D> {
    fn source(&self) -> BodySource<Self> {
        BodySource::copied(|_| Some(Self::new()))
    }
}

impl<D: Buf + Clone> RetryBody for Full<D> {
    fn source(&self) -> BodySource<Self> {
        let length = usize::try_from(self.size_hint().lower()).unwrap_or(usize::MAX);
        BodySource::new(Source::Copied(|body| Some(body.clone())), length)
    }
}

impl RetryBody for () {
    fn source(&self) -> BodySource<Self> {
        BodySource::copied(|()| Some(()))
    }
}

impl RetryBody for &str {
    fn source(&self) -> BodySource<Self> {
        BodySource::new(Source::Copied(|body| Some(*body)), self.len())
    }
}

impl RetryBody for Bytes {
    fn source(&self) -> BodySource<Self> {
        BodySource::new(Source::Copied(|body| Some(body.clone())), self.len())
    }
}

impl RetryBody for String {
    fn source(&self) -> BodySource<Self> {
        // The bytes came from a string, so nothing is lost.
        let rebuild = |body: ReplayBody| {
            String::from_utf8_lossy(&body.into_bytes().unwrap_or_default()).into_owned()
        };
        BodySource::new(Source::Owned(String::as_bytes, rebuild), self.len())
    }
}

impl RetryBody for Vec<u8> {
    fn source(&self) -> BodySource<Self> {
        let rebuild = |body: ReplayBody| body.into_bytes().unwrap_or_default().into();
        BodySource::new(Source::Owned(Vec::as_slice, rebuild), self.len())
    }
}

impl<E: From<io::Error> + Into<BoxError> + 'static> RetryBody for BoxBody<Bytes, E> {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, |body| body.map_err(carry).boxed())
    }
}

impl<E: From<io::Error> + Into<BoxError> + 'static> RetryBody for UnsyncBoxBody<Bytes, E> {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, |body| body.map_err(carry).boxed_unsync())
    }
}

fn carry<E: From<io::Error>>(error: BoxError) -> E {
    error
        .downcast()
        .map_or_else(io::Error::other, |error| *error)
        .into()
}
