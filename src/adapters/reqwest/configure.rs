//! Sets up a client so that each attempt is one request.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use tower::util::MapRequestLayer;

use super::reqwest::{self, Client, ClientBuilder};
use crate::call::OuterAttempt;
use crate::classify::credential_headers;
use crate::layers::SafeRetryLayer;
use crate::policy::Policy;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives a client the settings on which the promises depend.
///
/// - Its own retry is off, since that can run a POST twice.
/// - It follows no redirects, so that its errors are proof for
///   [`Policy::retry_unsent`](crate::Policy::retry_unsent). Without that setting you may turn them on again.
/// - A connect ends after 5 s, well before the attempt timeout, or after the builder's own connect
///   timeout if that is shorter.
///
/// With reqwest's feature `http2`, set `http2_keep_alive_interval` too.
pub fn configure(builder: ClientBuilder) -> ClientBuilder {
    let own = span(&builder, "connect_timeout").unwrap_or(CONNECT_TIMEOUT);
    builder
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(own.min(CONNECT_TIMEOUT))
}

/// The value of a setting. A builder shows those only in its `Debug` output.
pub(super) fn setting(builder: &ClientBuilder, name: &str) -> Option<String> {
    let settings = format!("{builder:?}");
    let (_, value) = settings.rsplit_once(&format!(" {name}: "))?;
    value.split([',', ' ']).next().map(str::to_owned)
}

pub(super) fn span(builder: &ClientBuilder, name: &str) -> Option<Duration> {
    humantime::parse_duration(&setting(builder, name)?).ok()
}

/// Builds a client and its retry layer, which may then resend any request that never connected.
///
/// The client has the settings of [`configure`], and the layer treats its errors as
/// [`Policy::retry_unsent`] would, also after a reload. It does not trust the errors of a client that
/// you have built yourself.
///
/// On the client from `build` or `per_endpoint`, a redirect leaves the request undone, so it is no success:
///
/// | The answer | With `with_retry` | As a middleware or a tower layer |
/// |---|---|---|
/// | a GET or HEAD gets any 3xx but 304 | an `Error`, whose `location()` says where to go | the response, which a proxy can pass on |
/// | a write gets 307 or 308 | the response, with a report of a `permanent_failure` | the same, with the layer from `build` |
///
/// # Errors
///
/// If reqwest cannot build the client.
pub fn build(
    builder: ClientBuilder,
    policy: Policy,
) -> Result<(Client, SafeRetryLayer), reqwest::Error> {
    let client = build_own(builder)?;
    let policy = policy.for_own_client(default_credentials(&client), false);
    Ok((client, SafeRetryLayer::new(policy)))
}

/// The names of the credentials that a client adds to each request.
pub(super) fn default_credentials(client: &Client) -> Vec<HeaderName> {
    credential_headers(&default_headers(client))
        .cloned()
        .collect()
}

/// The names of a client's default headers, with empty values that are sensitive where its own are.
/// It shows them only in its `Debug` output, as `"name": "value"` or `"name": Sensitive`.
fn default_headers(client: &Client) -> HeaderMap {
    let settings = format!("{client:?}");
    let header = |(end, separator): (usize, &str)| {
        let name: HeaderName = settings[..end].rsplit('"').next()?.parse().ok()?;
        let mut value = HeaderValue::from_static("");
        value.set_sensitive(settings[end + separator.len()..].starts_with("Sensitive"));
        Some((name, value))
    };
    settings.match_indices("\": ").filter_map(header).collect()
}

/// Makes a client that neither resends nor redirects, and makes itself known to the attempt which it sends.
///
/// reqwest's clients cannot be compared, and its errors do not show a redirect before them. But it
/// calls two functions of ours from inside the request's future: one before it connects, and one
/// after an error, unless the body is a stream. So what stays unproven is only a stream that an open
/// HTTP/2 connection refuses.
pub(super) fn build_own(builder: ClientBuilder) -> Result<Client, reqwest::Error> {
    let never = reqwest::retry::never().classify_fn(|result| {
        if result.error().is_some() {
            OuterAttempt::note_own_client();
        }
        result.success()
    });
    let connecting = MapRequestLayer::new(|target| {
        OuterAttempt::note_own_client();
        target
    });
    configure(builder)
        .retry(never)
        .connector_layer(connecting)
        .build()
}
