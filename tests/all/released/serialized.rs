//! Version 1 of a serialized `Report` and `Snapshot`. Never edit these tests.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Ejection, Endpoints, Pacing, SafeRetryLayer};

use crate::support::{busy, ms, play, report, request, steady};

/// Fields may be added. Those that were `stored` keep their name and their value, but for the
/// wording of a `reason`.
fn assert_has_all(stored: &Value, now: &Value) {
    match stored {
        Value::Object(fields) => {
            for (name, stored) in fields {
                let now = now
                    .get(name)
                    .unwrap_or_else(|| panic!("no {name} in {now}"));
                match name.as_str() {
                    "reason" => assert_eq!(stored.is_string(), now.is_string()),
                    _ => assert_has_all(stored, now),
                }
            }
        }
        Value::Array(items) => {
            let now = now.as_array().unwrap();
            assert_eq!(items.len(), now.len(), "{now:?}");
            items
                .iter()
                .zip(now)
                .for_each(|(stored, now)| assert_has_all(stored, now));
        }
        _ => assert_eq!(stored, now),
    }
}

#[tokio::test(start_paused = true)]
async fn a_report_has_the_fields_of_version_1() {
    let policy = steady().endpoints(Endpoints::new(["http://a"]).unwrap());
    let script = [Step::applied_then_lost().after(ms(250)), busy("60")];
    let (answer, _) = play(policy, script, request("GET", "/orders", "")).await;
    let stored = serde_json::from_str(include_str!("report-1.json")).unwrap();
    assert_has_all(&stored, &json!(report(&answer)));
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_has_the_fields_of_version_1() {
    let endpoints = Endpoints::new(["http://a"]).unwrap();
    let policy = (steady().retry_unsent(true).max_attempts(1))
        .endpoints(endpoints.ejection(Ejection::new().failures(1)))
        .breaker(Breaker::new())
        .pacing(Pacing::new().at_most(10, ms(2_000)));
    let (layer, mock) = (SafeRetryLayer::new(policy), Mock::new([Step::refused()]));
    let call = || {
        layer
            .layer(mock.clone())
            .oneshot(request("GET", "/orders", ""))
    };
    call().await.unwrap_err();
    let (_, snapshot) = tokio::join!(join_all([call(), call()]), async {
        sleep(ms(1)).await;
        layer.snapshot()
    });
    let stored = serde_json::from_str(include_str!("snapshot-1.json")).unwrap();
    assert_has_all(&stored, &json!(snapshot));
}
