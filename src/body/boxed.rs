//! Any body as one type.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

pub(crate) type DynBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

/// What a poll of a body gives.
pub(crate) type Polled<Data = Bytes, E = BoxError> = Poll<Option<Result<Frame<Data>, E>>>;

pub(crate) fn box_body(body: impl Body<Error: Into<BoxError>> + Send + 'static) -> DynBody {
    Box::pin(AsBytes { body })
}

pin_project! {
    /// `BodyExt::map_frame` would do, but it forgets the size hint.
    struct AsBytes<B> {
        #[pin]
        body: B,
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for AsBytes<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        // For `Bytes`, `copy_to_bytes` only hands the buffer over.
        let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        let frame = self.project().body.poll_frame(cx);
        frame
            .map_ok(|frame| frame.map_data(to_bytes))
            .map_err(Into::into)
    }

    same_size_as_body!();
}

/// Takes a frame that was just yielded off a body's size hint.
pub(crate) fn consume<E>(hint: &mut SizeHint, polled: &Polled<Bytes, E>) {
    if let Poll::Ready(Some(Ok(frame))) = polled {
        let read = frame.data_ref().map_or(0, Bytes::len) as u64;
        hint.set_lower(hint.lower().saturating_sub(read));
        if let Some(upper) = hint.upper() {
            hint.set_upper(upper.saturating_sub(read));
        }
    }
}

/// The error of a body that ended cleanly before its stated length.
pub(crate) fn cut_short() -> BoxError {
    io::Error::from(io::ErrorKind::UnexpectedEof).into()
}
