//! What a [`Client`](super::client::Client) gives each request before it enters the pipeline.

use std::time::Duration;

use http::HeaderMap;

use super::reqwest::Request;

pub(crate) struct Defaults {
    /// They become the request's own, so that a credential among them stays with its origin.
    pub(super) headers: HeaderMap,
    /// That of reqwest's builder. The retry layer allows for it only if the request has it.
    pub(super) timeout: Option<Duration>,
}

impl Defaults {
    pub(super) fn add_to(&self, request: &mut Request) {
        for name in self.headers.keys() {
            if !request.headers().contains_key(name) {
                for value in self.headers.get_all(name) {
                    // A map that is full has more headers than any server takes.
                    let _ = request.headers_mut().try_append(name, value.clone());
                }
            }
        }
        if let (None, Some(timeout)) = (request.timeout(), self.timeout) {
            *request.timeout_mut() = Some(timeout);
        }
    }
}
