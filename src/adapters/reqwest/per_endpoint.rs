//! reqwest's client, one for each endpoint.

use super::configure::build_own;
use super::reqwest::{Client, ClientBuilder, Error};
use crate::layers::PerEndpoint;

/// A reqwest client for each endpoint. It connects to the endpoint's address, and checks the
/// certificate against the service's name.
///
/// Each starts from `builder` and gets the settings of [`configure`](super::configure::configure). Its
/// proxy is not used for a primary endpoint or for one that is an address, since a proxy would choose the
/// server itself. Use the result as the service inside the retry layer, as the last middleware, or with
/// [`RetryRequest::via`](super::request::RetryRequest::via).
///
/// reqwest takes the name that it verifies from the URL. So over TLS, a `Host` header of yours does
/// not become the URL's authority, and a strict HTTP/2 server may reject one that differs from it.
pub fn per_endpoint(
    builder: impl Fn() -> ClientBuilder + Send + Sync + 'static,
) -> PerEndpoint<Client, Error> {
    let make = PerEndpoint::try_new(move |target| {
        let is_direct =
            target.is_endpoint && (target.address.ip().is_some() || !target.is_fallback());
        build_own(match target.name_and_address() {
            Some((name, address)) => builder().no_proxy().resolve(name, address),
            None if is_direct => builder().no_proxy(),
            None => builder(),
        })
    });
    make.trusting_uri()
}
