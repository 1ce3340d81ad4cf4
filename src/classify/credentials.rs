//! The parts of a request that say who the caller is.

use http::{HeaderMap, HeaderName};

use crate::types::could_be_token;

/// The headers in which APIs take a key or a token, and by which they count a quota.
pub(crate) const ACCOUNT_HEADERS: [&str; 6] = [
    "api-key",
    "authorization",
    "private-token",
    "x-api-key",
    "x-goog-api-key",
    "x-shopify-access-token",
];

/// Secrets that name no account. They may change from one request of an account to the next.
const SECRET_HEADERS: [&str; 8] = [
    "apikey",
    "cookie",
    "ocp-apim-subscription-key",
    "x-access-token",
    "x-amz-security-token",
    "x-auth-token",
    "x-functions-key",
    "x-vault-token",
];

/// The names of query parameters, in lower case and without `-` or `_`. A fixed list, since a rule
/// such as "ends in token" would take a `page_token` away, and so change what is asked for.
const SECRET_PARAMETERS: [&str; 18] = [
    "accesstoken",
    "apikey",
    "apitoken",
    "authtoken",
    "clientsecret",
    "idtoken",
    "oauthtoken",
    "password",
    "privatetoken",
    "refreshtoken",
    "sig",
    "signature",
    "subscriptionkey",
    "xamzcredential",
    "xamzsecuritytoken",
    "xamzsignature",
    "xgoogcredential",
    "xgoogsignature",
];

/// These may as well name what is asked for, as in `?key=color`. So their value decides.
const AMBIGUOUS_PARAMETERS: [&str; 4] = ["auth", "key", "secret", "token"];

/// The names of the headers that hold a credential, or that the user has marked as sensitive.
pub(crate) fn credential_headers(headers: &HeaderMap) -> impl Iterator<Item = &HeaderName> {
    let is_secret = |name: &HeaderName| {
        ACCOUNT_HEADERS.contains(&name.as_str()) || SECRET_HEADERS.contains(&name.as_str())
    };
    headers
        .iter()
        .filter_map(move |(name, value)| (value.is_sensitive() || is_secret(name)).then_some(name))
}

/// What is left of a `query` without its credentials. `None` if it has none.
pub(crate) fn without_credentials(query: &str) -> Option<String> {
    let is_secret = |parameter: &&str| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let mut name = name.to_ascii_lowercase();
        for mark in ["%5f", "%2d", "_", "-"] {
            name = name.split(mark).collect();
        }
        SECRET_PARAMETERS.contains(&&*name)
            || (AMBIGUOUS_PARAMETERS.contains(&&*name) && could_be_token(value))
    };
    let kept: Vec<_> = query.split('&').filter(|it| !is_secret(it)).collect();
    Some(kept.join("&")).filter(|kept| kept.len() < query.len())
}
