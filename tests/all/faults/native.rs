//! The errors of native-tls, from real handshakes.

use std::net::TcpStream;

use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use native_tls::{Certificate, HandshakeError, TlsConnector};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::{BoxError, service_fn};
use tower_safe_retry::ErrorKind::{Connect, Tls};

use super::Verdict::{self, Permanent, Unsent};
use super::verdict;
use crate::support::server::raw;
use crate::support::tls::{Authority, Identity, secure};

/// What becomes of a call whose handshake with `url` fails.
async fn handshake(trusted: &Authority, url: String) -> Verdict {
    let root = Certificate::from_pem(trusted.pem().as_bytes()).unwrap();
    let tls = TlsConnector::builder()
        .add_root_certificate(root)
        .build()
        .unwrap();
    let connector = service_fn(move |uri: http::Uri| {
        let tls = tls.clone();
        let connect = move || -> Result<TokioIo<tokio::net::TcpStream>, BoxError> {
            match tls.connect(
                "127.0.0.1",
                TcpStream::connect(uri.authority().unwrap().as_str())?,
            ) {
                Err(HandshakeError::Failure(error)) => Err(error.into()),
                _ => panic!("the handshake must fail"),
            }
        };
        Box::pin(async { tokio::task::spawn_blocking(connect).await.unwrap() })
    });
    verdict(
        Client::builder(TokioExecutor::new()).build(connector),
        &secure(url),
    )
    .await
}

#[tokio::test]
async fn a_bad_certificate_is_permanent() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    for acceptor in [
        theirs.acceptor(Identity::Valid),
        ours.acceptor(Identity::Expired),
        ours.acceptor(Identity::WrongName),
    ] {
        let url = raw(move |_, stream| acceptor.accept(stream)).await;
        assert_eq!(handshake(&ours, url).await, Permanent(Tls));
    }
}

#[tokio::test]
async fn a_broken_handshake_is_unsent_unless_the_peer_refuses_or_speaks_no_tls() {
    for (reply, expected) in [
        (&b""[..], Unsent(Connect)),
        // Half a record, then the alerts `internal_error` and `handshake_failure`.
        (&[22, 3, 3, 0, 90, 2], Unsent(Connect)),
        (&[21, 3, 3, 0, 2, 2, 80], Unsent(Connect)),
        (&[21, 3, 3, 0, 2, 2, 40], Permanent(Tls)),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", Permanent(Tls)),
    ] {
        let url = raw(move |_, mut stream| async move {
            stream.read_buf(&mut Vec::with_capacity(16 << 10)).await?;
            stream.write_all(reply).await
        });
        assert_eq!(
            handshake(&Authority::new("ours"), url.await).await,
            expected,
            "{reply:?}"
        );
    }
}
