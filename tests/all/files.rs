//! Request bodies that each attempt reads afresh, over real sockets.

use std::error::Error as _;
use std::fs::{self, File};
use std::future::ready;
use std::io;
use std::path::Path;

use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::BoxError;
use tower_safe_retry::Outcome::{PermanentFailure, Success};
use tower_safe_retry::{ErrorKind, ReplayBody};

use crate::support::server::{PROTOCOLS, Protocol, client, scripted};
use crate::support::{blob, drain, end, quick, request, through};

#[tokio::test]
async fn a_file_or_a_range_of_it_is_sent_again_at_any_size() {
    let (file, data) = (tempfile::NamedTempFile::new().unwrap(), blob(3 << 20, 1));
    fs::write(&file, &data).unwrap();
    for protocol in PROTOCOLS {
        for (body, sent) in [
            (ReplayBody::file(&file).await, data.clone()),
            (
                ReplayBody::file_range(&file, 7..=200_000).await,
                data.slice(7..=200_000),
            ),
            (
                ReplayBody::file_range(&file, 3 << 20..).await,
                data.slice(..0),
            ),
        ] {
            let (url, record) = scripted(&[503, 200]).await;
            let answer = through(
                quick(),
                client(protocol),
                request("PUT", &url, body.unwrap()),
            )
            .await;
            assert_eq!(end(&answer), (Success, 2));
            assert!(record.bodies() == [sent.clone(), sent]);
        }
    }
}

#[tokio::test]
async fn a_bad_path_or_range_is_refused_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "12345").unwrap();
    for (path, range, kind) in [
        (Path::new("no-such-file"), (0, 0), io::ErrorKind::NotFound),
        (Path::new("."), (0, 0), io::ErrorKind::InvalidInput),
        (file.path(), (0, 5), io::ErrorKind::InvalidInput),
        (file.path(), (4, 2), io::ErrorKind::InvalidInput),
        (file.path(), (0, u64::MAX), io::ErrorKind::InvalidInput),
    ] {
        let error = ReplayBody::file_range(path, range.0..=range.1)
            .await
            .unwrap_err();
        assert_eq!(error.kind(), kind, "{path:?} {range:?}");
    }
}

#[tokio::test]
async fn a_file_that_changes_between_attempts_is_not_sent() {
    fn keeping_its_time(path: &Path) {
        let modified = fs::metadata(path).unwrap().modified().unwrap();
        fs::write(path, "other").unwrap();
        File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_modified(modified)
            .unwrap();
    }

    let changes: [fn(&Path); 4] = [
        |path| fs::write(path, "other").unwrap(),
        |path| fs::write(path, "first and more").unwrap(),
        |path| fs::remove_file(path).unwrap(),
        keeping_its_time,
    ];
    for change in changes {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("upload");
        fs::write(&path, "first").unwrap();
        let (body, (url, record)) = (
            ReplayBody::file(&path).await.unwrap(),
            scripted(&[503, 200]).await,
        );
        let policy = quick().classifier(move |result| {
            if result.status().is_some() {
                change(&path);
            }
            None
        });
        let answer = through(policy, client(Protocol::Http1), request("PUT", &url, body)).await;
        assert_eq!(end(&answer), (PermanentFailure, 2));
        assert!(answer.unwrap_err().source().unwrap().is::<io::Error>());
        assert_eq!(record.bodies(), ["first"]);
    }
}

#[tokio::test]
async fn no_byte_is_read_from_a_file_that_changes_during_an_attempt() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, blob(1 << 20, 1)).unwrap();
    let mut body = ReplayBody::file(&file).await.unwrap();
    assert!(body.frame().await.unwrap().is_ok());
    fs::write(&file, blob(1 << 20, 2)).unwrap();
    let (bytes, error) = drain(body).await;
    assert!(bytes.is_empty() && error.is_some());
}

#[tokio::test]
async fn a_source_that_is_longer_than_it_states_fails_the_call_and_is_never_stored() {
    for protocol in PROTOCOLS {
        for stated in [0, 3, 5, 12] {
            let open = move || {
                let frames = ["hello", "", " world"].map(|text| Ok(Frame::data(text.as_bytes())));
                let body = StreamBody::new(stream::iter::<[Result<_, BoxError>; 3]>(frames));
                ready(io::Result::Ok((body, stated)))
            };
            let (body, (url, record)) = (
                ReplayBody::reopen(open).await.unwrap(),
                scripted(&[200]).await,
            );
            let answer = through(quick(), client(protocol), request("PUT", &url, body)).await;
            assert_eq!(answer.unwrap_err().kind(), Some(ErrorKind::RequestBody));
            assert!(record.bodies().is_empty(), "{protocol:?} {stated}");
        }
    }
}
