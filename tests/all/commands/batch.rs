//! The `batch` example.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use super::{example, finish, run};
use crate::support::server::scripted;

#[tokio::test]
#[ignore = "takes over five seconds"]
async fn without_arguments_it_shows_plain_backoff_beside_pacing() {
    let ran = run(&mut example("batch")).await;
    assert_eq!(ran.status, 0);
    assert!(
        ran.output.contains("plain backoff: ") && ran.output.contains("pacing: 2000 succeeded")
    );
}

#[tokio::test]
async fn it_reads_a_list_as_people_write_it_and_goes_on_after_a_bad_line() {
    let (url, _) = scripted(&[429, 200]).await;
    let mut child = example("batch")
        .arg("-")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let list = format!("\u{feff}# a comment\r\n  {url}a \r\n\r\nno url\r\n{url}b");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(list.as_bytes())
        .await
        .unwrap();
    let ran = finish(child).await;
    let mut starts: Vec<_> = ran
        .output
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    starts.sort();
    assert_eq!((ran.status, starts), (1, vec!["200", "200", "error"]));

    let ran = run(example("batch").arg("no-such-file")).await;
    assert!(ran.status == 2 && ran.log.contains("no-such-file"));
}
