//! A response body that counts as in flight until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, SizeHint};
use pin_project_lite::pin_project;

use crate::body::Polled;
use crate::shared::OpenResponse;

pin_project! {
    pub(crate) struct OpenBody<B> {
        #[pin]
        body: B,
        open: Option<OpenResponse>,
    }
}

impl<B: Body> OpenBody<B> {
    pub(crate) fn new(body: B, open: Option<OpenResponse>) -> Self {
        let open = open.filter(|_| !body.is_end_stream());
        Self { body, open }
    }
}

impl<B: Body> Body for OpenBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Data, B::Error> {
        let mut this = self.project();
        let polled = this.body.as_mut().poll_frame(cx);
        if let Some(open) = this.open {
            open.record_read(polled.is_pending().then_some(cx.waker()));
        }
        let polled = ready!(polled);
        let has_data = matches!(&polled, Some(Ok(frame)) if frame.is_data());
        this.open
            .take_if(|_| !has_data || this.body.is_end_stream());
        Poll::Ready(polled)
    }

    same_size_as_body!();
}
