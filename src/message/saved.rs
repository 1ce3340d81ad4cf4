//! A whole request, kept by a layer that may send it again but leaves the attempts to the retry layer.

use http::Extensions;
use tower::BoxError;

use super::{Outgoing, SavedHead};
use crate::body::{RetryBody, SavedBody, Upload, UploadHandle};
use crate::policy::Rules;

pub(crate) struct SavedRequest<B> {
    pub(crate) head: SavedHead,
    body: Option<SavedBody<B>>,
    /// The stream that the last copy reads. Dropping the handle ends that copy's body in an error.
    upload: Option<UploadHandle>,
}

impl<B: RetryBody> SavedRequest<B> {
    /// Saves `request` as far as the `rules` ask for that, and returns its first copy.
    pub(crate) fn new<Req: Outgoing<Body = B>>(mut request: Req, rules: &Rules) -> (Self, Req) {
        let head = SavedHead::new(&request.head(), rules.replay);
        let (body, source) = request.body();
        let (mut body, mut upload) = (source.save(body, rules), source.upload());
        let request =
            request.map_body(|it| source.convert(it, rules, &mut body, Some(&mut upload)));
        let upload = match upload {
            Upload::Streamed(handle) => Some(handle),
            Upload::InMemory(_) => None,
        };
        (Self { head, body, upload }, request)
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.body.as_ref().is_some_and(SavedBody::is_replayable)
    }

    /// A copy with these further `extensions`. It supersedes the last one.
    pub(crate) fn copy<Req: Outgoing<Body = B>>(&mut self, extensions: Extensions) -> Option<Req> {
        // Held, so that the last copy cannot overflow the recording before it is superseded.
        self.upload.as_ref().map(UploadHandle::hold);
        let (body, upload) = self.body.as_ref()?.body()?;
        self.upload = upload;
        self.head.request(body, extensions)
    }

    /// The error of a stream that has failed. The inner service has seen only a stand-in for it.
    pub(crate) fn take_body_error(&mut self) -> Option<BoxError> {
        self.upload.take()?.hold().failure
    }

    /// Lets the last copy's upload go on, since a response may come before it has ended.
    pub(crate) fn release(self) {
        if let Some(upload) = self.upload {
            upload.release();
        }
    }
}
