//! `fetch`.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use super::{Ran, example, finish, run};
use crate::resume::{Act, Origin, cut};
use crate::support::blob;
use crate::support::server::{closed_port, raw, read_head, replying, scripted};
use crate::support::tls::{Authority, Identity, secure};

fn command(folder: &Path, options: &str, url: &str) -> tokio::process::Command {
    let mut command = example("fetch");
    command
        .current_dir(folder)
        .args(["--base-delay", "0.001"])
        .args(options.split_whitespace())
        .arg(url);
    command
}

async fn fetch(folder: &Path, options: &str, url: &str) -> Ran {
    run(&mut command(folder, options, url)).await
}

fn files(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[tokio::test]
async fn the_exit_status_says_whether_to_run_it_again() {
    let (folder, (closed, _socket)) = (tempfile::tempdir().unwrap(), closed_port());
    let busy = replying("HTTP/1.1 429 X\r\nretry-after: 30\r\ncontent-length: 0\r\n\r\n").await;
    for (options, url, status, last_line) in [
        (
            "",
            scripted(&[503, 200]).await.0,
            0,
            "result=success attempts=2 http=200 error=-",
        ),
        (
            "",
            scripted(&[503]).await.0,
            75,
            "result=retry_exhausted attempts=4 http=503",
        ),
        (
            "",
            scripted(&[302]).await.0,
            1,
            "result=permanent_failure attempts=1",
        ),
        (
            "--success 304,404",
            scripted(&[404]).await.0,
            0,
            "result=success attempts=1 http=404",
        ),
        (
            "",
            busy,
            75,
            "result=deferred attempts=1 http=429 error=- retry_after=30 may_have_applied=true",
        ),
        (
            "-d a",
            scripted(&[503]).await.0,
            1,
            "result=not_idempotent attempts=1",
        ),
        (
            "-d a -H Idempotency-Key:7",
            scripted(&[503]).await.0,
            75,
            "result=retry_exhausted attempts=4",
        ),
        (
            "-d a --generate-key",
            scripted(&[503]).await.0,
            1,
            "result=retry_exhausted attempts=4",
        ),
        (
            "-X PUT --read-only",
            scripted(&[503]).await.0,
            1,
            "result=not_idempotent",
        ),
        (
            "-d a --retry-unsent",
            closed.clone(),
            75,
            "http=- error=connect retry_after=- may_have_applied=false",
        ),
        ("-H s3cret", closed.clone(), 2, "expected 'Name: value'"),
        ("-o missing/out", closed.clone(), 2, "cannot write"),
        ("-T missing", closed.clone(), 2, "cannot read"),
        (
            "",
            "ftp://me:s3cret@127.0.0.1/".into(),
            2,
            "must start with http",
        ),
    ] {
        let ran = fetch(folder.path(), options, &url).await;
        assert!(
            ran.status == status && ran.log.lines().last().unwrap().contains(last_line),
            "{options}: {} {}",
            ran.status,
            ran.log
        );
        assert!(!ran.log.contains("s3cret"));
    }
}

#[tokio::test]
async fn the_output_file_is_private_and_replaced_only_on_success() {
    let (folder, (url, _)) = (
        tempfile::tempdir().unwrap(),
        scripted(&[404, 304, 200]).await,
    );
    let (folder, read) = (folder.path(), |name| {
        fs::read_to_string(folder.path().join(name)).unwrap()
    });
    fs::write(folder.join("out"), "old").unwrap();
    for (status, content) in [(1, "old"), (0, "old"), (0, "answer")] {
        assert_eq!(
            (
                fetch(folder, "-o out -D head --success 304", &url)
                    .await
                    .status,
                read("out")
            ),
            (status, content.into())
        );
    }
    assert_eq!(
        (files(folder), read("out.failed")),
        (
            ["head", "out", "out.failed"].map(String::from).to_vec(),
            "answer".into()
        )
    );
    assert!(read("head").starts_with("HTTP/1.1 200 OK\r\n"));
    #[cfg(unix)]
    for name in files(folder) {
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&fs::metadata(folder.join(name)).unwrap()) & 0o777,
            0o600
        );
    }
}

#[tokio::test]
async fn header_files_are_read_as_editors_save_them_and_secrets_stay_out_of_the_log() {
    let (folder, text) = (
        tempfile::tempdir().unwrap(),
        "\u{feff}# tokens\r\nX-Token: s3cret é \r\n\r\nX-Token:b",
    );
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let (url, record) = scripted(&[503, 200]).await;
        fs::write(folder.path().join("headers"), bytes).unwrap();
        let ran = fetch(
            folder.path(),
            "-H @headers",
            &(url.replace("//", "//me:s3cret@") + "a?s3cret"),
        )
        .await;
        assert!(
            ran.output == "answer"
                && ran
                    .log
                    .contains(&format!("attempt=2/4 url={url}a http=200"))
                && !ran.log.contains("s3cret")
        );
        let headers = &record.all()[1].headers;
        assert_eq!(
            headers.get_all("x-token").iter().collect::<Vec<_>>(),
            ["s3cret é", "b"]
        );
        assert_eq!(headers["authorization"], "Basic bWU6czNjcmV0");
    }
}

#[tokio::test]
async fn a_file_is_reopened_and_standard_input_is_recorded_up_to_the_limit() {
    let (folder, large) = (tempfile::tempdir().unwrap(), blob(3 << 20, 1));
    fs::write(folder.path().join("large"), &large).unwrap();
    for (options, data, copies) in [
        ("-T large", large.clone(), 2),
        ("-T -", large.slice(..200_000), 2),
        ("-T -", large, 1),
    ] {
        let (url, record) = scripted(&[503, 200]).await;
        let mut child = command(folder.path(), options, &url)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, piped) = (child.stdin.take().unwrap(), data.clone());
        tokio::spawn(async move { input.write_all(&piped).await });
        assert_eq!(
            finish(child)
                .await
                .log
                .contains("result=body_not_replayable"),
            copies == 1
        );
        assert!(record.bodies() == vec![data; copies]);
    }
}

#[tokio::test]
async fn a_cut_download_is_fetched_again_or_resumed_and_never_spliced() {
    let (folder, object) = (tempfile::tempdir().unwrap(), blob(300_000, 1));
    let changed = Act {
        header: Some(("etag", "\"v2\"")),
        ..Act::default()
    };
    let origin = Origin::new(object.clone(), &[cut(100_000), changed]);
    assert_eq!(
        fetch(folder.path(), "--resume -o out", &origin.listen().await)
            .await
            .status,
        1
    );
    assert_eq!(files(folder.path()), ["out.failed"]);

    for (options, second_range) in [("-o out", ""), ("--resume -o out", "100000-")] {
        let origin = Origin::new(object.clone(), &[cut(100_000), Act::default()]);
        assert_eq!(
            fetch(folder.path(), options, &origin.listen().await)
                .await
                .status,
            0
        );
        assert_eq!(origin.asked(), ["", second_range]);
        assert!(fs::read(folder.path().join("out")).unwrap() == object);
    }
}

#[tokio::test]
async fn https_needs_a_trusted_root() {
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::new("ours"));
    fs::write(folder.path().join("ca.pem"), authority.pem()).unwrap();
    let acceptor = authority.acceptor(Identity::Valid);
    let url = raw(move |_, stream| {
        let accepting = acceptor.accept(stream);
        async {
            let mut stream = accepting.await?;
            read_head(&mut stream).await;
            stream
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
                .await
        }
    });
    let url = secure(url.await);
    assert_eq!(
        fetch(folder.path(), "--cacert ca.pem", &url).await.output,
        "ok"
    );
    assert!(
        fetch(folder.path(), "", &url)
            .await
            .log
            .contains("result=permanent_failure attempts=1 http=- error=tls")
    );
}
