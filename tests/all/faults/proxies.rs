//! Faults of CONNECT and SOCKS proxies. None of them connects onward.

use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_safe_retry::ErrorKind::{Connect, InvalidRequest};

use super::Verdict::{Permanent, Unsent};
use super::verdict;
use crate::support::server::{closed_port, raw, replying};

const TARGET: &str = "http://127.0.0.1:9/";

/// A server that answers each message of the client with the next of `replies`, and then closes.
async fn socks(replies: &'static [&'static [u8]]) -> http::Uri {
    let url = raw(move |_, mut stream| async move {
        for reply in replies {
            let _ = stream.read(&mut [0; 512]).await?;
            stream.write_all(reply).await?;
        }
        std::io::Result::Ok(())
    });
    url.await.parse().unwrap()
}

#[tokio::test]
async fn a_failed_tunnel_is_unsent_unless_the_proxy_wants_credentials() {
    let (closed, _socket) = closed_port();
    for (proxy, expected) in [
        (
            replying("HTTP/1.1 502 Bad Gateway\r\n\r\n").await,
            Unsent(Connect),
        ),
        (replying("HTTP/1.1 503 Busy\r\n\r\n").await, Unsent(Connect)),
        (replying("").await, Unsent(Connect)),
        (closed.clone(), Unsent(Connect)),
        (
            replying("HTTP/1.1 407 Who\r\n\r\n").await,
            Permanent(Connect),
        ),
        (closed.replacen("http", "ftp", 1), Permanent(InvalidRequest)),
    ] {
        let tunnel = Tunnel::new(proxy.parse().unwrap(), HttpConnector::new());
        let client = Client::builder(TokioExecutor::new()).build(tunnel);
        assert_eq!(verdict(client, TARGET).await, expected, "{proxy}");
    }
}

#[tokio::test]
async fn a_socks_failure_is_unsent_unless_the_proxy_denies_the_request() {
    let (closed, _socket) = closed_port();
    for (proxy, expected) in [
        (
            socks(&[&[5, 0], &[5, 4, 0, 1, 0, 0, 0, 0, 0, 0]]).await,
            Unsent(Connect),
        ),
        (
            socks(&[&[5, 0], &[5, 5, 0, 1, 0, 0, 0, 0, 0, 0]]).await,
            Unsent(Connect),
        ),
        (socks(&[&[5, 0], &[]]).await, Unsent(Connect)),
        (closed.parse().unwrap(), Unsent(Connect)),
        (
            socks(&[&[5, 0], &[5, 2, 0, 1, 0, 0, 0, 0, 0, 0]]).await,
            Permanent(Connect),
        ),
        (socks(&[&[5, 0xff]]).await, Permanent(Connect)),
    ] {
        let client =
            Client::builder(TokioExecutor::new()).build(SocksV5::new(proxy, HttpConnector::new()));
        assert_eq!(verdict(client, TARGET).await, expected);
    }
    for (proxy, expected) in [
        (socks(&[&[0, 91, 0, 0, 0, 0, 0, 0]]).await, Unsent(Connect)),
        (
            socks(&[&[0, 93, 0, 0, 0, 0, 0, 0]]).await,
            Permanent(Connect),
        ),
    ] {
        let client =
            Client::builder(TokioExecutor::new()).build(SocksV4::new(proxy, HttpConnector::new()));
        assert_eq!(verdict(client, TARGET).await, expected);
    }
}
