//! The body type that any other can be turned into.

use std::any::{Any, TypeId};
use std::ops::RangeBounds;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{io, mem};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use tower::BoxError;

use super::reopen::{Reopen, check_empty};
use super::shared::Reader;
use crate::body::{Polled, box_body};

/// A request body that can be sent again, made from any other.
///
/// A stream is recorded while the first attempt sends it, and never read ahead. Past
/// [`Policy::replay_limit`](crate::Policy::replay_limit) it is still sent whole, but not retried;
/// [`reopen`](Self::reopen) has no such limit. The reader of an abandoned attempt ends in an error,
/// so a server never takes part of an upload for the whole.
///
/// It is `Send + Sync + Unpin` even where its source is not.
///
/// ```
/// use tower_safe_retry::ReplayBody;
///
/// fn forward(request: http::Request<hyper::body::Incoming>) -> http::Request<ReplayBody> {
///     request.map(ReplayBody::new)
/// }
/// ```
///
/// # Recording
///
/// A request that is not safe to repeat is recorded only if something could show that it was not applied:
/// `retry_unsent`, a classifier or `not_applied_statuses`. Without those, only a `NotSent` error permits
/// its retry. Its stream must then be unread, and a `String` or `Vec` at most 64 KiB.
pub struct ReplayBody(pub(super) Kind);

pub(super) enum Kind {
    Whole(Bytes),
    Stream(Reader, Option<Reopen>),
}

impl ReplayBody {
    /// Wraps a stream. For bytes in memory use `From`, which has no limit to pass.
    pub fn new<B>(body: B) -> Self
    where
        B: Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let mut body = Some(body);
        if let Some(same) = (&mut body as &mut dyn Any).downcast_mut::<Option<Self>>() {
            return same.take().unwrap_or_default();
        }
        let stream = body.filter(|body| !body.is_end_stream());
        stream.map_or_else(Self::default, |body| {
            let reader = Reader::new(box_body(body));
            if TypeId::of::<B>() == TypeId::of::<Full<Bytes>>() {
                reader.mark_in_memory();
            }
            Self(Kind::Stream(reader, None))
        })
    }

    /// A body of any size, which each attempt reads afresh from its source.
    ///
    /// `open` gives the body and its length. It is called here for the first attempt, and again
    /// when a later one starts to read. If the length has changed, or the body is not of that
    /// length, the call fails. To catch a change that keeps the length, have `open` check a
    /// version, as [`file`](Self::file) does.
    ///
    /// Pass the result to the layer as it is: inside another body it is just a stream.
    ///
    /// ```
    /// use http_body_util::Full;
    /// use tower_safe_retry::ReplayBody;
    ///
    /// # async fn load(_: &str) -> std::io::Result<bytes::Bytes> { Ok("blob".into()) }
    /// # async fn upload() -> std::io::Result<()> {
    /// let body = ReplayBody::reopen(|| async {
    ///     let blob = load("sha256:0a1b").await?;
    ///     let length = blob.len() as u64;
    ///     std::io::Result::Ok((Full::new(blob), length))
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The error of the first `open`.
    pub async fn reopen<F, Fut, B, E>(open: F) -> Result<Self, E>
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(B, u64), E>> + Send + 'static,
        B: Body + Send + 'static,
        B::Error: Into<BoxError>,
        E: Into<BoxError>,
    {
        let (body, length) = open().await?;
        let mut first = box_body(body);
        if length == 0 {
            if let Err(error) = check_empty(first).await {
                return Ok(Self(Kind::Stream(Reader::failed(error), None)));
            }
            first = box_body(Self::default());
        }
        let (reader, reopen) = Reopen::new(first, length, open);
        Ok(Self(Kind::Stream(reader, Some(reopen))))
    }

    /// A file of any size, which each attempt reads afresh.
    ///
    /// If the file is written to or replaced after this, the call fails rather than send other
    /// bytes. The file's length, times and identity show that, and are checked after each read.
    ///
    /// ```no_run
    /// # async fn upload() -> Result<(), tower::BoxError> {
    /// let body = tower_safe_retry::ReplayBody::file("backup.tar").await?;
    /// let request = http::Request::put("http://localhost/backup.tar").body(body)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the file cannot be opened, or is not a regular file.
    #[cfg(not(target_os = "unknown"))]
    pub async fn file(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::file_range(path, ..).await
    }

    /// A range of the bytes of a [`file`](Self::file), such as one part of a multipart upload.
    ///
    /// # Errors
    ///
    /// As for `file`, and if the range does not lie within the file.
    #[cfg(not(target_os = "unknown"))]
    pub async fn file_range(
        path: impl AsRef<Path>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<Self> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let source = super::file::Source::find(path.as_ref(), bounds).await?;
        Self::reopen(move || source.clone().open()).await
    }

    pub(crate) fn into_bytes(self) -> Result<Bytes, Self> {
        match self.0 {
            Kind::Whole(bytes) => Ok(bytes),
            Kind::Stream(..) => Err(self),
        }
    }

    /// A reader of what is left of this body, which no call watches and nobody has polled.
    pub(super) fn into_unread(self) -> (Reader, Option<Reopen>) {
        match self.0 {
            Kind::Stream(reader, reopen) if reader.is_new() => (reader, reopen),
            Kind::Stream(ref reader, ref reopen) if !reader.was_polled() => {
                let reopen = reopen.clone();
                (Reader::new(box_body(self)), reopen)
            }
            _ => (Reader::new(box_body(self)), None),
        }
    }
}

impl Body for ReplayBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match &mut self.0 {
            Kind::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Kind::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(mem::take(bytes))))),
            Kind::Stream(reader, _) => reader.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Stream(reader, _) => reader.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Stream(reader, _) => reader.size_hint(),
        }
    }
}

/// An empty body.
impl Default for ReplayBody {
    fn default() -> Self {
        Bytes::new().into()
    }
}

macro_rules! impl_from {
    ($($bytes:ty),*) => {$(
        impl From<$bytes> for ReplayBody {
            fn from(bytes: $bytes) -> Self {
                Self(Kind::Whole(bytes.into()))
            }
        }
    )*};
}

impl_from!(Bytes, String, Vec<u8>, &'static str, &'static [u8]);

opaque_debug!(ReplayBody);

/// Makes further copies of a body that needs no recording for that.
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
pub(crate) struct BodyCopier(Result<Bytes, Reopen>);

#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
impl BodyCopier {
    /// `None` for a stream that cannot be reopened.
    pub(crate) fn of(body: &ReplayBody) -> Option<Self> {
        Some(Self(match &body.0 {
            Kind::Whole(bytes) => Ok(bytes.clone()),
            Kind::Stream(reader, reopen) => Err(reopen.clone().filter(|_| !reader.was_polled())?),
        }))
    }

    pub(crate) fn copy(&self) -> ReplayBody {
        ReplayBody(match &self.0 {
            Ok(bytes) => Kind::Whole(bytes.clone()),
            Err(reopen) => Kind::Stream(reopen.reader(), Some(reopen.clone())),
        })
    }
}
