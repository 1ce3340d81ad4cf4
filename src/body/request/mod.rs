//! How each type of request body is sent again.

mod record;
mod reopen;
mod replay;
mod tape;

use std::{fmt, io};

use bytes::{Buf, Bytes};
use http_body::Body;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};
use tower::BoxError;

use self::reopen::Reopen;
use self::replay::Kind;
pub use self::replay::ReplayBody;
use self::tape::Recording;
pub(crate) use self::tape::{Cursor, Upload};
use crate::policy::{Lease, Settings};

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
///     fn into_source(self) -> BodySource<Self> {
///         BodySource::copied(self, |body| Some(body.clone()))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "tower-safe-retry cannot send a body of type `{Self}` again",
    note = "wrap it with `ReplayBody::new(body)` and make `ReplayBody` the client's body type",
    note = "for the bodies of axum, tonic and reqwest, turn on the feature `axum-0_8`, `tonic-0_14` or `reqwest-0_13`"
)]
pub trait RetryBody: Sized {
    /// Says how to get this body for each attempt.
    fn into_source(self) -> BodySource<Self>;
}

/// A request body, and the way to get it again. See [`RetryBody`].
pub struct BodySource<B>(Source<B>);

type Copy<B> = fn(&B) -> Option<B>;
type Wrap<B> = fn(ReplayBody) -> B;

enum Source<B> {
    Copied(B, Copy<B>),
    /// A body whose bytes are known without reading it.
    Whole(B, Bytes, Wrap<B>),
    Streamed(ReplayBody, Wrap<B>),
}

impl<B> BodySource<B> {
    /// A body in memory. Each `copy` must yield the same bytes, whatever is done to the others.
    ///
    /// If `copy` gives `None`, the request is sent but not retried.
    #[inline]
    pub fn copied(body: B, copy: fn(&B) -> Option<B>) -> Self {
        Self(Source::Copied(body, copy))
    }

    /// A stream, recorded as it is sent. `wrap` makes a `B` of each attempt's reader.
    #[inline]
    pub fn streamed(body: B, wrap: fn(ReplayBody) -> B) -> Self
    where
        B: Body<Error: Into<BoxError>> + Send + 'static,
    {
        if body.is_end_stream() {
            Self(Source::Whole(body, Bytes::new(), wrap))
        } else {
            Self::replayed(ReplayBody::new(body), wrap)
        }
    }

    pub(crate) fn replayed(body: ReplayBody, wrap: Wrap<B>) -> Self {
        Self(match body.into_bytes() {
            Ok(bytes) => Source::Whole(wrap(bytes.clone().into()), bytes, wrap),
            Err(stream) => Source::Streamed(stream, wrap),
        })
    }

    /// The first attempt's body and its cursor, and the spare if one is `wanted` under a policy.
    ///
    /// A stream is watched even when it is not recorded, for its progress and its error.
    #[inline]
    pub(crate) fn start(self, wanted: Option<&Settings>) -> (B, Option<Cursor>, Option<Spare<B>>) {
        let Source::Streamed(body, wrap) = self.0 else {
            let (body, spare) = self.unwatched(wanted.is_some());
            return (body, None, spare);
        };
        let (reader, reopen) = body.into_unread();
        let cursor = reader.watch();
        let spare = wanted.map(|settings| match reopen {
            Some(reopen) => Again::Reopened(reopen, wrap),
            None => {
                let lease = Lease::new(settings.shared.memory.clone(), settings.replay_limit);
                Again::Recorded(reader.record(lease), wrap)
            }
        });
        (wrap(ReplayBody(Kind::Stream(reader, None))), Some(cursor), spare.map(Spare))
    }

    /// The body, and a spare if one is `wanted` and no stream has to be recorded for it.
    #[inline]
    pub(crate) fn unwatched(self, wanted: bool) -> (B, Option<Spare<B>>) {
        let (spare, body) = match self.0 {
            Source::Copied(body, _) | Source::Whole(body, ..) if !wanted => (None, body),
            Source::Copied(body, copy) => (copy(&body).map(|kept| Again::Copied(kept, copy)), body),
            Source::Whole(body, bytes, wrap) => (Some(Again::Whole(bytes, wrap)), body),
            Source::Streamed(body, wrap) => (None, wrap(body)),
        };
        (body, spare.map(Spare))
    }
}

impl<B> fmt::Debug for BodySource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodySource").finish_non_exhaustive()
    }
}

/// What a call keeps in order to send its body again.
pub(crate) struct Spare<B>(Again<B>);

enum Again<B> {
    Copied(B, Copy<B>),
    Whole(Bytes, Wrap<B>),
    Recorded(Recording, Wrap<B>),
    Reopened(Reopen, Wrap<B>),
}

impl<B> Spare<B> {
    pub(crate) fn is_replayable(&self) -> bool {
        match &self.0 {
            Again::Recorded(recording, _) => recording.is_whole(),
            _ => true,
        }
    }

    pub(crate) fn body(&self) -> Option<(B, Option<Cursor>)> {
        let (reader, wrap) = match &self.0 {
            Again::Copied(body, copy) => return Some((copy(body)?, None)),
            Again::Whole(bytes, wrap) => return Some((wrap(bytes.clone().into()), None)),
            Again::Recorded(recording, wrap) => (recording.reader()?, wrap),
            Again::Reopened(reopen, wrap) => (reopen.reader(), wrap),
        };
        let cursor = reader.watch();
        Some((wrap(ReplayBody(Kind::Stream(reader, None))), Some(cursor)))
    }
}

impl RetryBody for ReplayBody {
    fn into_source(self) -> BodySource<Self> {
        if self.is_end_stream() {
            return BodySource::replayed(Self::default(), |body| body);
        }
        BodySource::replayed(self, |body| body)
    }
}

impl<D> RetryBody for Empty<D> {
    #[inline]
    fn into_source(self) -> BodySource<Self> {
        BodySource::copied(self, |_| Some(Self::new()))
    }
}

impl<D: Buf + Clone> RetryBody for Full<D> {
    #[inline]
    fn into_source(self) -> BodySource<Self> {
        cloned(self)
    }
}

macro_rules! impl_by_clone {
    ($($body:ty),*) => {$(
        impl RetryBody for $body {
            #[inline]
            fn into_source(self) -> BodySource<Self> {
                cloned(self)
            }
        }
    )*};
}

impl_by_clone!((), String, &str, Vec<u8>, Bytes);

impl<E: From<io::Error> + Into<BoxError> + 'static> RetryBody for BoxBody<Bytes, E> {
    fn into_source(self) -> BodySource<Self> {
        BodySource::streamed(self, |body| body.map_err(carry).boxed())
    }
}

impl<E: From<io::Error> + Into<BoxError> + 'static> RetryBody for UnsyncBoxBody<Bytes, E> {
    fn into_source(self) -> BodySource<Self> {
        BodySource::streamed(self, |body| body.map_err(carry).boxed_unsync())
    }
}

#[inline]
fn cloned<B: Clone>(body: B) -> BodySource<B> {
    BodySource::copied(body, |body| Some(body.clone()))
}

fn carry<E: From<io::Error>>(error: BoxError) -> E {
    error.downcast().map_or_else(io::Error::other, |error| *error).into()
}
