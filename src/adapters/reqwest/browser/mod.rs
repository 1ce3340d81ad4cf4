//! What takes the place of the pipeline and the request in a browser.
//!
//! There, reqwest hands each request to `fetch`, which connects and follows redirects unseen. Its response
//! cannot be built and has no extensions, so bodies are neither buffered nor resumed.

mod message;
pub(super) mod pipeline;
pub(crate) mod request;
