//! Faults before there is a connection.

use std::future::ready;
use std::net::SocketAddr;

use futures_util::future::join_all;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tower::service_fn;
use tower_safe_retry::ErrorKind::{Connect, InvalidRequest, Timeout, Tls};
use tower_safe_retry::{Outcome, classify_error};

use super::Verdict::{Permanent, Unsent};
use super::verdict;
use crate::support::server::{PROTOCOLS, Protocol, client, closed_port, raw};
use crate::support::tls::{Authority, Identity, secure};
use crate::support::{end, ms, quick, report, request, through};

#[tokio::test]
async fn a_refused_connection_is_unsent_also_for_calls_that_shared_it() {
    let (url, _socket) = closed_port();
    for client in PROTOCOLS.map(client) {
        for verdict in join_all((0..8).map(|_| verdict(client.clone(), &url))).await {
            assert_eq!(verdict, Unsent(Connect));
        }
    }
}

#[tokio::test]
async fn the_classifier_works_outside_the_layer() {
    let (url, _socket) = closed_port();
    let error = client(Protocol::Http1)
        .request(request("GET", &url, ""))
        .await
        .unwrap_err();
    let class = classify_error(&error);
    assert_eq!(
        (class.kind(), class.is_transient(), class.is_unsent()),
        (Connect, true, true)
    );
}

#[tokio::test]
async fn a_name_that_does_not_resolve_is_unsent() {
    let resolver = service_fn(|_| ready(Err::<std::iter::Empty<SocketAddr>, _>(std::fmt::Error)));
    let custom =
        Client::builder(TokioExecutor::new()).build(HttpConnector::new_with_resolver(resolver));
    assert_eq!(verdict(custom, "http://api.test/").await, Unsent(Connect));
    // No query can hold a label this long, so the system's resolver fails without sending one.
    let url = format!("http://{}.invalid/", "a".repeat(70));
    assert_eq!(
        verdict(client(Protocol::Http1), &url).await,
        Unsent(Connect)
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_connect_timeout_is_unsent() {
    let (url, socket) = closed_port();
    let listener = socket.listen(1).unwrap();
    let mut backlog = Vec::new();
    while backlog.len() < 200
        && let Ok(stream) =
            tokio::time::timeout(ms(200), TcpStream::connect(listener.local_addr().unwrap())).await
    {
        backlog.push(stream);
    }
    let mut tcp = HttpConnector::new();
    tcp.set_connect_timeout(Some(ms(50)));
    assert_eq!(
        verdict(Client::builder(TokioExecutor::new()).build(tcp), &url).await,
        Unsent(Timeout)
    );
}

#[tokio::test]
async fn a_bad_certificate_is_permanent() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    for acceptor in [
        theirs.acceptor(Identity::Valid),
        ours.acceptor(Identity::Expired),
        ours.acceptor(Identity::WrongName),
    ] {
        let url = secure(raw(move |_, stream| acceptor.accept(stream)).await);
        for protocol in PROTOCOLS {
            assert_eq!(verdict(ours.client(protocol), &url).await, Permanent(Tls));
        }
    }
}

#[cfg(feature = "rustls")]
#[tokio::test]
async fn a_broken_handshake_is_unsent_unless_the_peer_speaks_no_tls() {
    use tokio::io::AsyncWriteExt;

    const INTERNAL_ERROR_ALERT: &[u8] = &[21, 3, 3, 0, 2, 2, 80];
    for (reply, resets, expected) in [
        (&b""[..], true, Unsent(Connect)),
        (b"", false, Unsent(Connect)),
        (INTERNAL_ERROR_ALERT, false, Unsent(Tls)),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", false, Permanent(Tls)),
    ] {
        let url = raw(move |_, mut stream| async move {
            stream.read_exact(&mut [0; 3]).await?;
            let hello_length = stream.read_u16().await?;
            stream.read_exact(&mut vec![0; hello_length.into()]).await?;
            stream.write_all(reply).await?;
            if resets {
                stream.set_zero_linger()
            } else {
                Ok(())
            }
        });
        assert_eq!(
            verdict(
                Authority::new("ours").client(Protocol::Http1),
                &secure(url.await)
            )
            .await,
            expected
        );
    }
}

#[tokio::test]
async fn a_stalled_handshake_is_ended_by_our_timeout_which_proves_nothing() {
    let url =
        secure(raw(|_, mut stream| async move { stream.read_to_end(&mut Vec::new()).await }).await);
    let policy = quick().retry_unsent(true).attempt_timeout(ms(50));
    let answer = through(
        policy,
        Authority::new("ours").client(Protocol::Http1),
        request("POST", &url, ""),
    )
    .await;
    assert_eq!(end(&answer), (Outcome::NotIdempotent, 1));
    assert!(report(&answer).may_have_applied() && answer.unwrap_err().is_timeout());
}

#[tokio::test]
async fn a_uri_that_the_client_cannot_use_is_permanent() {
    let (url, _socket) = closed_port();
    let ftp = url.replacen("http", "ftp", 1);
    for url in [&ftp, &secure(url), "/relative"] {
        assert_eq!(
            verdict(client(Protocol::Http1), url).await,
            Permanent(InvalidRequest),
            "{url}"
        );
    }
    assert_eq!(
        verdict(Authority::new("ours").client(Protocol::Http1), &ftp).await,
        Permanent(InvalidRequest)
    );
    // This connector speaks only TLS, and a certificate cannot have this name.
    for url in [ftp.replacen("ftp", "http", 1), "https://a..b/".to_owned()] {
        assert_eq!(
            verdict(Authority::new("ours").client(Protocol::Http1), &url).await,
            Permanent(InvalidRequest),
            "{url}"
        );
    }
}

/// As native-tls fails when the peer closes during the handshake: with a type of its own, and no cause.
#[tokio::test]
async fn an_unknown_error_while_connecting_is_transient_at_any_depth() {
    #[derive(Debug, thiserror::Error)]
    #[error("the handshake failed")]
    struct Handshake(#[source] Option<Box<Handshake>>);

    for depth in 0..3 {
        let error =
            move || (0..depth).fold(Handshake(None), |cause, _| Handshake(Some(cause.into())));
        let connector = service_fn(move |_| ready(Err::<TokioIo<TcpStream>, _>(error())));
        let client = Client::builder(TokioExecutor::new()).build(connector);
        assert_eq!(verdict(client, "https://api.test/").await, Unsent(Connect));
    }
}
