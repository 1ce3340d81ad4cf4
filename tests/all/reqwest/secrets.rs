//! An error that `main` returns is printed, so it must not hold the secrets of its URL.

use std::error::Error as StdError;
use std::iter::successors;

use tower::{BoxError, ServiceExt, service_fn};
use tower_safe_retry::{BearerLayer, SafeRetry, Token};

use super::ours::{RequestBuilderExt, ResponseExt};
use super::own_client::built;
use super::reqwest;
use super::reqwest_middleware::ClientBuilder;
use crate::support::quick;
use crate::support::server::{closed_port, scripted};

fn with_secrets(origin: &str) -> String {
    format!("{origin}hooks/s3cret-4f9a27c1e6b8/send?key=s3cret").replace("://", "://me:s3cret@")
}

fn assert_clean(error: &(dyn StdError + 'static)) {
    let causes = successors(Some(error), |error| (*error).source());
    let text: String = causes.map(|it| format!("{it} {it:?} {it:#?}\n")).collect();
    assert!(
        text.contains("/hooks/***/send") && !text.contains("s3cret"),
        "{text}"
    );
}

#[tokio::test]
async fn no_cause_of_an_error_has_the_query_the_user_or_a_token() {
    let ((client, retry), (closed, _socket)) = (built(), closed_port());
    let url = with_secrets(&closed);
    assert_clean(
        &client
            .get(&url)
            .with_retry(&retry)
            .send()
            .await
            .unwrap_err(),
    );

    let middleware = ClientBuilder::new(client.clone())
        .with(retry.clone())
        .build();
    assert_clean(&middleware.get(&url).send().await.unwrap_err());

    let answer = client
        .get(with_secrets(&scripted(&[404]).await.0))
        .with_retry(&retry)
        .send()
        .await;
    assert_clean(&answer.unwrap().error_for_status_with_report().unwrap_err());

    let login = client.clone();
    let bearer = BearerLayer::new(&closed, move || {
        let sending = login.get(&url).send();
        async { sending.await.map(|_| Token::new("a")) }
    });
    let request = client.get(&closed).with_retry(&retry).bearer(&bearer);
    assert_clean(&request.send().await.unwrap_err());
}

#[tokio::test]
async fn nor_has_the_debug_output_over_an_error_of_the_users_own() {
    #[derive(Debug, thiserror::Error)]
    #[error("the API has failed")]
    struct ApiError(#[from] reqwest::Error);

    let ((client, _), (closed, _socket)) = (built(), closed_port());
    let api = service_fn(async |request| {
        Ok::<_, BoxError>(client.execute(request).await.map_err(ApiError)?)
    });
    let request = client.get(with_secrets(&closed)).build().unwrap();
    let text = format!(
        "{:?}",
        SafeRetry::new(api, quick())
            .oneshot(request)
            .await
            .unwrap_err()
    );
    assert!(
        text.contains("/hooks/***/send") && !text.contains("s3cret"),
        "{text}"
    );
}
