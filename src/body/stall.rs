//! A response body that ends in an error when it stalls.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use crate::body::Polled;
use crate::rt::{Instant, Timer, after};
use crate::types::timed_out;

pin_project! {
    pub(crate) struct StallTimeout<B> {
        #[pin]
        body: B,
        timeout: Option<Duration>,
        // Runs from when a read first has to wait, so a slow reader never trips it.
        #[pin]
        timer: Timer,
    }
}

impl<B> StallTimeout<B> {
    pub(crate) fn new(body: B, timeout: Option<Duration>) -> Self {
        let timer = Timer::new();
        Self {
            body,
            timeout,
            timer,
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for StallTimeout<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.project();
        let Poll::Ready(polled) = this.body.poll_frame(cx).map_err(Into::into) else {
            let from_now = || Some(after(Instant::now(), (*this.timeout)?));
            let expiry = this.timer.expiry().or_else(from_now);
            ready!(this.timer.poll_until(expiry, cx));
            return Poll::Ready(Some(Err(timed_out())));
        };
        let data = polled.iter().flatten().find_map(Frame::data_ref);
        if data.is_some_and(|data| !data.is_empty()) {
            this.timer.stop();
        }
        Poll::Ready(polled)
    }

    same_size_as_body!();
}
