//! Faults on an HTTP/1 connection.

use std::sync::{Arc, Mutex};

use hyper_util::client::legacy::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tower_safe_retry::ErrorKind::{ConnectionLost, Protocol, Tls};
use tower_safe_retry::Outcome;

use super::Verdict::{Doubtful, Permanent};
use super::verdict;
use crate::support::server::Protocol::Http1;
use crate::support::server::{PROTOCOLS, client, raw, read_head, replying, respond, serve};
use crate::support::tls::{Authority, Identity, secure};
use crate::support::{drain, end, ms, quick, report, request, through};

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

#[tokio::test]
async fn a_missing_cut_or_garbled_answer_leaves_doubt() {
    for (reply, kind) in [
        ("", ConnectionLost),
        ("HTTP/1.1 200 OK\r\ncontent-le", ConnectionLost),
        ("SSH-2.0\r\n\r\n", Protocol),
    ] {
        assert_eq!(
            verdict(client(Http1), &replying(reply).await).await,
            Doubtful(kind),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn a_reset_after_the_request_looks_like_a_close_on_accept() {
    let resetting = raw(|_, mut stream| async move {
        read_head(&mut stream).await;
        stream.set_zero_linger()
    });
    for url in [
        resetting.await,
        raw(|_, stream| async { drop(stream) }).await,
    ] {
        assert_eq!(verdict(client(Http1), &url).await, Doubtful(ConnectionLost));
    }
}

#[tokio::test]
async fn a_stale_connection_is_harmless_only_if_it_closed_while_idle() {
    for closes_while_idle in [true, false] {
        let closed = Arc::new(Notify::new());
        let tell = closed.clone();
        let url = raw(move |_, mut stream| {
            let tell = tell.clone();
            async move {
                read_head(&mut stream).await;
                stream.write_all(OK).await?;
                if closes_while_idle {
                    stream.shutdown().await?;
                }
                // Ends at the client's own close, or at its next request.
                read_head(&mut stream).await;
                tell.notify_one();
                std::io::Result::Ok(())
            }
        })
        .await;
        let client = client(Http1);
        client.request(request("POST", &url, "")).await.unwrap();
        if closes_while_idle {
            closed.notified().await;
            assert_eq!(
                end(&through(quick(), client, request("POST", &url, "")).await),
                (Outcome::Success, 1)
            );
        } else {
            tokio::time::sleep(ms(50)).await;
            assert_eq!(verdict(client, &url).await, Doubtful(ConnectionLost));
        }
    }
}

#[tokio::test]
async fn a_cut_body_is_the_callers_to_see() {
    let url = replying("HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\nhalf").await;
    let answer = through(quick(), client(Http1), request("GET", &url, "")).await;
    assert_eq!(end(&answer), (Outcome::Success, 1));
    assert!(drain(answer.unwrap()).await.1.is_some());
}

#[tokio::test]
async fn an_aborted_connection_task_is_not_taken_for_proof() {
    #[derive(Clone, Default)]
    struct Tasks(Arc<Mutex<JoinSet<()>>>);

    impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Tasks {
        fn execute(&self, task: F) {
            self.0.lock().unwrap().spawn(task);
        }
    }

    let tasks = Tasks::default();
    let client = Client::builder(tasks.clone()).build_http();
    let url = raw(move |_, mut stream| {
        let tasks = tasks.clone();
        async move {
            read_head(&mut stream).await;
            tasks.0.lock().unwrap().abort_all();
            stream.read_u8().await
        }
    });
    let answer = through(
        quick().retry_unsent(true),
        client,
        request("POST", &url.await, ""),
    )
    .await;
    assert_eq!(end(&answer), (Outcome::NotIdempotent, 1));
    assert!(report(&answer).may_have_applied());
}

#[test]
fn a_get_on_a_connection_whose_runtime_ends_is_retried() {
    let runtime = || {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap()
    };
    let (first, second, client) = (runtime(), runtime(), client(Http1));
    let arrived = Arc::new(Notify::new());
    let tell = arrived.clone();
    let url = second.block_on(serve(move |number, _| {
        let tell = tell.clone();
        async move {
            if number == 1 {
                tell.notify_one();
                std::future::pending::<()>().await;
            }
            respond(200, "")
        }
    }));
    first
        .block_on(client.request(request("GET", &url, "")))
        .unwrap();
    let answer = second.block_on(async {
        // The connection returns to the pool on the first runtime.
        tokio::time::sleep(ms(100)).await;
        let end_first = async {
            arrived.notified().await;
            first.shutdown_background();
        };
        tokio::join!(
            through(quick(), client, request("GET", &url, "")),
            end_first
        )
        .0
    });
    assert_eq!(end(&answer), (Outcome::Success, 2));
    assert_eq!(report(&answer).history()[0].error(), Some(ConnectionLost));
}

#[tokio::test]
async fn damage_to_a_tls_record_after_the_handshake_is_transient() {
    let authority = Authority::new("ours");
    // In the record's type, which TLS 1.3 authenticates too, and in its content.
    for (protocol, offset) in PROTOCOLS
        .into_iter()
        .flat_map(|protocol| [(protocol, 0), (protocol, 9)])
    {
        let acceptor = authority.acceptor(Identity::Valid);
        let url = raw(move |_, stream| {
            let accepting = acceptor.accept(stream);
            async move {
                let mut stream = accepting.await?;
                if protocol == Http1 {
                    read_head(&mut stream).await;
                } else {
                    crate::support::frames::Peer::accept(&mut stream)
                        .await?
                        .request()
                        .await?;
                }
                let ((mut tcp, mut session), mut record) = (stream.into_inner(), Vec::new());
                std::io::Write::write_all(&mut session.writer(), OK)?;
                session.write_tls(&mut record)?;
                record[offset] ^= 0x40;
                tcp.write_all(&record).await?;
                tcp.read_to_end(&mut Vec::new()).await
            }
        });
        assert_eq!(
            verdict(authority.client(protocol), &secure(url.await)).await,
            Doubtful(Tls),
            "{protocol:?} {offset}"
        );
    }
}

#[tokio::test]
async fn a_rejected_client_certificate_is_permanent() {
    let authority = Authority::new("ours");
    let acceptor = authority.acceptor(Identity::DemandsClientCertificate);
    let url = raw(move |_, stream| {
        let accepting = acceptor.accept(stream).into_fallible();
        // Reading on keeps a reset from overtaking the alert.
        async {
            accepting
                .await
                .err()?
                .1
                .read_to_end(&mut Vec::new())
                .await
                .ok()
        }
    });
    let url = secure(url.await);
    for protocol in PROTOCOLS {
        assert_eq!(
            verdict(authority.client(protocol), &url).await,
            Permanent(Tls),
            "{protocol:?}"
        );
    }
}

#[tokio::test]
async fn tls_that_ends_without_close_notify_leaves_doubt() {
    let authority = Authority::new("ours");
    for protocol in PROTOCOLS {
        let acceptor = authority.acceptor(Identity::Valid);
        let url = raw(move |_, stream| {
            let accepting = acceptor.accept(stream);
            async move {
                let mut stream = accepting.await?;
                if protocol == Http1 {
                    read_head(&mut stream).await;
                } else {
                    crate::support::frames::Peer::accept(&mut stream)
                        .await?
                        .request()
                        .await?;
                }
                let mut tcp = stream.into_inner().0;
                tcp.shutdown().await?;
                tcp.read_to_end(&mut Vec::new()).await
            }
        });
        assert_eq!(
            verdict(authority.client(protocol), &secure(url.await)).await,
            Doubtful(ConnectionLost)
        );
    }
}
