//! Errors inside other errors.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use tower::{BoxError, ServiceExt};
use tower_safe_retry::ErrorKind::{Connect, ConnectionLost, Other, Timeout};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Outcome, Report, classify_error};

use super::Verdict::{Doubtful, Permanent, Unsent};
use super::verdict;
use crate::support::server::Protocol::Http1;
use crate::support::server::{client, closed_port};
use crate::support::{URL, end, get, play, quick, request, through};

#[derive(Debug, thiserror::Error)]
enum Wrapper<E: StdError> {
    #[error(transparent)]
    Transparent(E),
}

#[tokio::test]
async fn an_io_error_is_seen_through_each_wrapper() {
    let errors: [(fn() -> io::Error, _); 4] = [
        (
            || io::ErrorKind::ConnectionReset.into(),
            Doubtful(ConnectionLost),
        ),
        (
            || io::Error::new(io::ErrorKind::TimedOut, "slow"),
            Doubtful(Timeout),
        ),
        (
            || std::net::TcpStream::connect(closed_port().1.local_addr().unwrap()).unwrap_err(),
            Doubtful(Connect),
        ),
        (
            || io::Error::new(io::ErrorKind::NotFound, "ConnectionReset"),
            Permanent(Other),
        ),
    ];
    let wrappers: [fn(io::Error) -> BoxError; 7] = [
        |error| anyhow::Error::from(error).into(),
        |error| anyhow::Error::from(error).context("while paying").into(),
        |error| Arc::new(error).into(),
        |error| Box::new(Box::new(error)),
        |error| {
            Box::new(Arc::<dyn StdError + Send + Sync>::from(BoxError::from(
                error,
            )))
        },
        |error| Wrapper::Transparent(error).into(),
        |error| anyhow::Error::from(Wrapper::Transparent(error)).into(),
    ];
    for (error, expected) in errors {
        for (index, wrap) in wrappers.into_iter().enumerate() {
            let mock = Mock::new([Step::error(move || wrap(error()))]);
            assert_eq!(verdict(mock, URL).await, expected, "wrapper {index}");
        }
    }
}

#[test]
fn a_message_that_looks_like_an_error_is_not_one() {
    for text in [
        "connection reset",
        "Kind(ConnectionReset,)",
        "TimedOut",
        "operation timed out",
    ] {
        for error in [BoxError::from(text), anyhow::anyhow!(text).into()] {
            assert!(!classify_error(&*error).is_transient(), "{text}");
        }
    }
}

#[tokio::test]
async fn a_wrapper_that_hides_the_proof_leaves_doubt_until_the_user_unwraps_it() {
    let (url, _socket) = closed_port();
    assert_eq!(
        verdict(client(Http1).map_err(Arc::new), &url).await,
        Unsent(Connect)
    );
    let hidden = client(Http1).map_err(Wrapper::Transparent);
    assert_eq!(verdict(hidden.clone(), &url).await, Doubtful(Connect));

    let policy = quick().retry_unsent(true).unwrap_error(
        |Wrapper::Transparent(error): &Wrapper<hyper_util::client::legacy::Error>| Some(error),
    );
    let answer = through(policy, hidden, request("POST", &url, "")).await;
    assert_eq!(end(&answer), (Outcome::RetryExhausted, 4));
}

#[tokio::test]
async fn a_report_is_found_inside_an_arc() {
    let error = play(quick(), [Step::applied_then_lost()], get())
        .await
        .0
        .unwrap_err();
    assert_eq!(
        Report::of(&BoxError::from(Arc::new(error))).map(Report::attempts),
        Some(4)
    );
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test]
async fn reqwests_timeout_and_status_are_seen_through_wrappers() {
    use crate::support::server::{reqwest, scripted, serve};

    let wrappers: [fn(reqwest::Error) -> BoxError; 4] = [
        BoxError::from,
        |error| Wrapper::Transparent(error).into(),
        |error| anyhow::Error::from(error).into(),
        |error| Arc::new(error).into(),
    ];
    let silent = serve(|_, _| std::future::pending()).await;
    for wrap in wrappers {
        let timeout = reqwest()
            .get(&silent)
            .timeout(crate::support::ms(10))
            .send()
            .await
            .unwrap_err();
        let class = classify_error(&*wrap(timeout));
        assert_eq!((class.kind(), class.is_transient()), (Timeout, true));

        for (statuses, is_transient) in [(&[503], true), (&[429], true), (&[404], false)] {
            let response = reqwest()
                .get(scripted(statuses).await.0)
                .send()
                .await
                .unwrap();
            let class = classify_error(&*wrap(response.error_for_status().unwrap_err()));
            assert_eq!(
                (
                    class.kind().as_str(),
                    class.is_transient(),
                    class.is_unsent()
                ),
                ("status", is_transient, false)
            );
        }
    }
}
