//! A body that each attempt reads afresh from its source.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tower::BoxError;

use super::shared::Reader;
use crate::body::{DynBody, Polled, box_body};

type Opening = Pin<Box<dyn Future<Output = Result<(DynBody, u64), BoxError>> + Send>>;

#[derive(Clone)]
pub(super) struct Reopen(Arc<Opener>);

struct Opener {
    open: Box<dyn Fn() -> Opening + Send + Sync>,
    length: u64,
}

impl Reopen {
    /// A reader of the `first` body, and the means to make more.
    pub(super) fn new<Fut, B, E>(
        first: DynBody,
        length: u64,
        open: impl Fn() -> Fut + Send + Sync + 'static,
    ) -> (Reader, Self)
    where
        Fut: Future<Output = Result<(B, u64), E>> + Send + 'static,
        B: Body<Error: Into<BoxError>> + Send + 'static,
        E: Into<BoxError>,
    {
        let open = Box::new(move || -> Opening {
            let opening = open();
            Box::pin(async {
                let (body, length) = opening.await.map_err(Into::into)?;
                Ok((box_body(body), length))
            })
        });
        let reader = ExactLength::reader(State::Open(first), length);
        (reader, Self(Arc::new(Opener { open, length })))
    }

    pub(super) fn reader(&self) -> Reader {
        ExactLength::reader(State::Opening((self.0.open)()), self.0.length)
    }
}

/// Yields exactly the promised length, or an error.
///
/// HTTP/1 stops reading at the stated length. So the last bytes are held back until the source has
/// shown that it ends there.
struct ExactLength {
    state: State,
    /// How many bytes the source has still to give.
    left: u64,
    last: Bytes,
}

enum State {
    Opening(Opening),
    Open(DynBody),
    /// With the trailers, until they are read.
    Ended(Option<Frame<Bytes>>),
}

impl ExactLength {
    fn new(state: State, length: u64) -> Self {
        Self {
            state,
            left: length,
            last: Bytes::new(),
        }
    }

    fn reader(state: State, length: u64) -> Reader {
        Reader::new(Box::pin(Self::new(state, length)))
    }
}

impl Body for ExactLength {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Self { state, left, last } = self.get_mut();
        loop {
            match state {
                State::Opening(opening) => match ready!(opening.as_mut().poll(cx))? {
                    (body, length) if length == *left => *state = State::Open(body),
                    _ => return Poll::Ready(Some(Err(changed()))),
                },
                State::Open(body) => {
                    let frame = ready!(body.as_mut().poll_frame(cx)).transpose()?;
                    match frame.map(Frame::into_data) {
                        Some(Ok(data)) => {
                            *left = left.checked_sub(data.len() as u64).ok_or_else(changed)?;
                            if *left > 0 || data.is_empty() {
                                return Poll::Ready(Some(Ok(Frame::data(data))));
                            }
                            *last = data;
                        }
                        _ if *left > 0 => return Poll::Ready(Some(Err(changed()))),
                        end => *state = State::Ended(end.and_then(Result::err)),
                    }
                }
                State::Ended(trailers) if last.is_empty() => {
                    return Poll::Ready(trailers.take().map(Ok));
                }
                State::Ended(_) => return Poll::Ready(Some(Ok(Frame::data(mem::take(last))))),
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left + self.last.len() as u64)
    }
}

/// Checks a source whose stated length is zero, since a transport would never read it.
pub(super) async fn check_empty(source: DynBody) -> Result<(), BoxError> {
    ExactLength::new(State::Open(source), 0)
        .collect()
        .await
        .map(drop)
}

fn changed() -> BoxError {
    io::Error::other("the request body's source does not have the length that it stated").into()
}
