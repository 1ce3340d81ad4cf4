//! `Policy::mark_exhausted`. A chain of proxies is in `simulation`.

use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Budget, Policy};

use crate::support::{RequestExt, busy, get, play, post, steady};

fn marking() -> Policy {
    steady().mark_exhausted(true)
}

#[tokio::test(start_paused = true)]
async fn only_a_call_that_has_used_its_attempts_or_budget_is_marked() {
    let marks = async |policy, step, request| {
        let response = play(policy, [step], request).await.0.unwrap();
        let header = |name| {
            response
                .headers()
                .get_all(name)
                .iter()
                .cloned()
                .collect::<Vec<_>>()
        };
        format!(
            "{:?} {:?}",
            header("x-should-retry"),
            header("grpc-retry-pushback-ms")
        )
    };
    let eager = || Step::status(503).header("x-should-retry", "true");
    assert_eq!(marks(marking(), eager(), get()).await, r#"["false"] []"#);
    assert_eq!(
        marks(marking().budget(Budget::new().reserve(0)), eager(), get()).await,
        r#"["false"] []"#
    );
    for (policy, step, request) in [
        (steady(), Step::status(503), get()),
        (marking(), Step::status(503), post()),
        (marking(), Step::status(404), get()),
        (marking(), busy("60"), get()),
        (marking(), Step::ok(), get()),
    ] {
        assert_eq!(marks(policy, step, request).await, "[] []");
    }

    let unavailable = Step::ok()
        .header("grpc-status", "14")
        .header("grpc-retry-pushback-ms", "5");
    let grpc = post().keyed().header("content-type", "application/grpc");
    assert_eq!(marks(marking(), unavailable, grpc).await, r#"[] ["-1"]"#);
}

#[cfg(feature = "axum-0_8")]
#[tokio::test(start_paused = true)]
async fn a_caller_does_not_retry_our_marked_error_as_an_axum_response() {
    use axum::response::IntoResponse;
    use tower::{BoxError, service_fn};
    use tower_safe_retry::test_util::Mock;

    use crate::support::through;

    for (content_type, is_marked, expected) in [
        ("text/plain", true, 4),
        ("application/grpc", true, 4),
        ("text/plain", false, 16),
    ] {
        let origin = Mock::new([Step::applied_then_lost()]);
        let proxy = service_fn(|request| {
            let forwarding = through(steady().mark_exhausted(is_marked), origin.clone(), request);
            // On a task of its own and without extensions, as if in another process.
            let answer = tokio::spawn(async {
                let mut response = forwarding.await.unwrap_err().into_response();
                response.extensions_mut().clear();
                response
            });
            async { answer.await.map_err(BoxError::from) }
        });
        let answer = through(
            steady(),
            proxy,
            post().keyed().header("content-type", content_type),
        )
        .await;
        assert_eq!(
            (answer.unwrap().status().as_u16(), origin.received().len()),
            (502, expected)
        );
    }
}
