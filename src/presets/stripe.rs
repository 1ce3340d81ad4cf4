//! Stripe's API.
//!
//! 409 and any 5xx are transient, but not a 5xx that Stripe replays. A POST under `/oauth` takes no key, so
//! it is sent once.
//!
//! With pacing, each credential has a quota for each `stripe-account` and `stripe-context`. A 429 for
//! `lock_timeout` slows no other call.
//!
//! Checked against: [Advanced error handling](https://docs.stripe.com/error-low-level), and Stripe's Python
//! library 17.2.

use std::time::Duration;

use http::Method;

use super::api::{Api, Keys, RequestTraits, conflict_or_fault, header, is, mentions};
use crate::types::Class;

pub(crate) const STRIPE: Api = Api {
    name: "stripe",
    backoff: Some([Duration::from_millis(500), Duration::from_secs(5)]),
    attempt_timeout: Some(Duration::from_secs(80)),
    keys: Keys::Honoured,
    traits: |head| RequestTraits {
        // OAuth takes no key, and a second use of a code revokes the connection.
        forbids_repeating: head.method == Method::POST
            && head.path().split('/').any(|name| name == "oauth"),
        wants_key: head.method == Method::DELETE && head.path().starts_with("/v2/"),
        ..RequestTraits::default()
    },
    quota_of: |head| ["stripe-account", "stripe-context"].map(|name| header(head.headers, name)),
    classify: |_, status, headers| {
        // Each retry would get the same saved answer.
        if status.is_server_error() && is(headers, "idempotent-replayed", "true") {
            return (!is(headers, "stripe-should-retry", "true")).then_some(Class::Permanent);
        }
        conflict_or_fault(status, headers)
    },
    // Another request has the object, which no pace would change.
    is_rate_limit: |result| mentions(result, "lock_timeout").then_some(false),
    ..Api::ANY
};
