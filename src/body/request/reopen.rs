//! A body that each attempt reads afresh from its source.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::shared::Reader;
use crate::body::{DynBody, box_body};

type Opening = Pin<Box<dyn Future<Output = Result<(DynBody, u64), BoxError>> + Send>>;

pub(super) struct Reopen(Box<Opener>);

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
                opening
                    .await
                    .map(|(body, length)| (box_body(body), length))
                    .map_err(Into::into)
            })
        });
        (
            ExactLength::reader(State::Open(first), length),
            Self(Box::new(Opener { open, length })),
        )
    }

    pub(super) fn reader(&self) -> Reader {
        ExactLength::reader(State::Opening((self.0.open)()), self.0.length)
    }
}

/// Yields exactly the promised length, or an error.
struct ExactLength {
    state: State,
    left: u64,
}

enum State {
    Opening(Opening),
    Open(DynBody),
}

impl ExactLength {
    fn reader(state: State, length: u64) -> Reader {
        Reader::new(Box::pin(Self {
            state,
            left: length,
        }))
    }
}

impl Body for ExactLength {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = loop {
            match &mut self.state {
                State::Open(body) => break ready!(body.as_mut().poll_frame(cx)).transpose()?,
                State::Opening(opening) => match ready!(opening.as_mut().poll(cx))? {
                    (body, length) if length == self.left => self.state = State::Open(body),
                    _ => return Poll::Ready(Some(Err(changed()))),
                },
            }
        };
        let left = match frame.as_ref().and_then(Frame::data_ref) {
            Some(data) => self.left.checked_sub(data.len() as u64),
            None => Some(0).filter(|_| self.left == 0),
        };
        self.left = left.ok_or_else(changed)?;
        Poll::Ready(frame.map(Ok))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left)
    }
}

fn changed() -> BoxError {
    io::Error::other("the length of the request body's source has changed").into()
}
