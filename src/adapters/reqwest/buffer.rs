//! Buffers one of reqwest's responses.
//!
//! A small answer mostly comes in one piece with its head. It then needs no buffer, and the loopback
//! benchmark shows what one would cost.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};

use super::message::to_http;
use super::reqwest::{Body, Error, Response};
use crate::body::{BufferHandle, Polled, box_body, consume};
use crate::layers::BufferPlan;

/// A body that has been polled twice. It gives those results first.
struct Peeked {
    ahead: [Polled<Bytes, Error>; 2],
    rest: Body,
    hint: SizeHint,
}

pub(super) fn buffered(plan: Option<BufferPlan>, response: Response) -> Response {
    let plan = match plan {
        Some(plan) if plan.is_automatic() => plan,
        Some(plan) => return plan.apply(response),
        None => return response,
    };
    let Some(extent) = plan.extent(response.status(), response.headers()) else {
        return response;
    };
    let (head, body) = to_http(response).into_parts();
    match whole(body) {
        Ok(data) => {
            let handle = BufferHandle::arrived(data.clone());
            let mut response = Response::from(http::Response::from_parts(head, data));
            response.extensions_mut().insert(handle);
            response
        }
        Err(body) => {
            let response = http::Response::from_parts(head, box_body(body));
            plan.buffer::<Response>(Some(extent), response)
        }
    }
}

/// All of a `body`, if that has arrived in one frame. Otherwise the body, with nothing lost.
fn whole(mut rest: Body) -> Result<Bytes, Box<Peeked>> {
    let (hint, cx) = (rest.size_hint(), &mut Context::from_waker(Waker::noop()));
    let first = Pin::new(&mut rest).poll_frame(cx);
    let is_all = |frame: &Frame<Bytes>| {
        (frame.data_ref()).is_some_and(|data| hint.exact() == Some(data.len() as u64))
    };
    // Trailers or an error may still follow.
    let second = match &first {
        Poll::Ready(Some(Ok(frame))) if is_all(frame) => Pin::new(&mut rest).poll_frame(cx),
        _ => Poll::Pending,
    };
    match [first, second] {
        [Poll::Ready(Some(Ok(frame))), Poll::Ready(None)] => {
            Ok(frame.into_data().unwrap_or_default())
        }
        ahead => Err(Box::new(Peeked { ahead, rest, hint })),
    }
}

impl HttpBody for Peeked {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Bytes, Error> {
        let polled = match self.ahead.iter_mut().find(|it| it.is_ready()) {
            Some(ahead) => mem::replace(ahead, Poll::Pending),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        };
        consume(&mut self.hint, &polled);
        polled
    }

    fn size_hint(&self) -> SizeHint {
        self.hint
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::io;

    use http::HeaderMap;
    use http_body_util::{BodyExt, Full};

    use super::*;

    fn done() -> Full<Bytes> {
        Full::from("done")
    }

    #[test]
    fn a_body_in_one_frame_is_whole() {
        assert_eq!(whole(Body::wrap(done())).ok().unwrap(), "done");
    }

    #[tokio::test]
    async fn trailers_after_the_last_byte_are_kept() {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 7.into())]);
        let body = done().with_trailers(ready(Some(Ok(trailers.clone()))));
        let body = whole(Body::wrap(body)).unwrap_err();
        assert_eq!(body.size_hint().exact(), Some(4));
        let all = body.collect().await.unwrap();
        assert_eq!(all.trailers(), Some(&trailers));
        assert_eq!(all.to_bytes(), "done");
    }

    #[tokio::test]
    async fn an_error_after_the_last_byte_is_kept() {
        let body = (done().map_err(io::Error::other))
            .with_trailers(ready(Some(Err(io::Error::other("reset")))));
        let mut body = whole(Body::wrap(body)).unwrap_err();
        let first = body.frame().await.unwrap().unwrap();
        assert_eq!(first.into_data().unwrap(), "done");
        assert!(body.frame().await.unwrap().is_err());
    }

    #[test]
    fn a_body_that_has_not_ended_is_not_whole() {
        assert!(whole(Body::wrap(done().with_trailers(pending()))).is_err());
    }
}
