//! The body type that any other can be turned into.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, mem};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::reopen::Reopen;
use super::shared::Reader;
use crate::body::box_body;

/// A request body that can be sent again, made from any other.
///
/// A stream is recorded while the first attempt sends it, and never read ahead. RetryState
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
            Self(Kind::Stream(Reader::new(box_body(body)), None))
        })
    }

    /// A body of any size, which each attempt reads afresh from its source.
    ///
    /// `open` gives the body and its length. It is called here for the first attempt, and again
    /// when a later one starts to read. If the length has changed, or the body is not of that
    /// length, the call fails. To catch a change that keeps the length, have `open` check a
    /// modification time or a version.
    ///
    /// Pass the result to the layer as it is: inside another body it is just a stream.
    ///
    /// ```no_run
    /// use futures_util::TryStreamExt;
    /// use http_body::Frame;
    /// use http_body_util::StreamBody;
    /// use tokio_util::io::ReaderStream;
    /// use tower_safe_retry::ReplayBody;
    ///
    /// # async fn upload() -> std::io::Result<()> {
    /// let body = ReplayBody::reopen(|| async {
    ///     let file = tokio::fs::File::open("backup.tar").await?;
    ///     let length = file.metadata().await?.len();
    ///     let frames = ReaderStream::new(file).map_ok(Frame::data);
    ///     std::io::Result::Ok((StreamBody::new(frames), length))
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
        let (reader, reopen) = Reopen::new(box_body(body), length, open);
        Ok(Self(Kind::Stream(reader, Some(reopen))))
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
            _ => (Reader::new(box_body(self)), None),
        }
    }
}

impl Body for ReplayBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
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

impl fmt::Debug for ReplayBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayBody").finish_non_exhaustive()
    }
}
