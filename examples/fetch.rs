//! An HTTP client for scripts, which retries only when that is safe. See `docs/commands.md`.
//!
//! ```sh
//! cargo run --features rustls --example fetch -- -o page.html http://localhost:8080/
//! ```
//!
//! - **`-o FILE`** appears or is replaced only on success, readable by its owner alone. A failing or
//!   partial answer goes to `FILE.failed`. A 304 that counts as success leaves the file as it is.
//! - **A descriptor, a pipe or a device**, such as `/dev/stderr`, is appended to. So is a file that is open
//!   as standard output or error. A name that cannot be created, or one file for `-o` and `-D`, is wrong
//!   usage.
//! - **The body** is buffered up to 64 MiB, and fetched again if it breaks. A larger one flows on within
//!   `--max-time`, as does a live stream that is not for `-o FILE`. With `--resume` it is streamed and
//!   continued instead, and `--max-time` covers the head and any stall.
//! - **`-T FILE`** is reopened for each attempt, and must not change. `-T -` is recorded up to 1 MiB.
//! - **`-d`** is sent as a form unless you give a `Content-Type`. User info in the URL becomes Basic
//!   authentication.
//! - **`-H @FILE`** has one header a line, in UTF-8 or UTF-16, up to 1 MiB. Blank lines and lines that
//!   start with `#` are skipped, so an empty file adds no header.
//!
//! SIGINT, SIGTERM, SIGHUP and SIGQUIT end it, even on a full pipe. On Linux, a signal that the parent
//! ignores stays ignored, as under `nohup`. A background job without a terminal still takes SIGINT and
//! SIGQUIT.

mod cli;
mod fetch {
    pub mod client;
    pub mod headers;
    pub mod log;
    pub mod options;
    pub mod output;
    pub mod request;
}

use std::time::Duration;

use clap::Parser;
use http::{Method, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};
use tower::{BoxError, ServiceExt};
use tower_safe_retry::{Error, Outcome, Report, classify_error};

use self::fetch::client::{self, ResponseBody};
use self::fetch::log::{Ending, Log};
use self::fetch::options::Options;
use self::fetch::output::Output;
use self::fetch::request;

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
/// `EX_TEMPFAIL`: running the same command again is safe, and may succeed.
const TRY_AGAIN: u8 = 75;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let options = Options::parse();
    let status = cli::signals::until_signal(
        async {
            fetch(&options).await.unwrap_or_else(|error| {
                cli::log(format_args!("fetch: {error}"));
                USAGE
            })
        },
        Duration::from_secs(1),
    );
    // Returning would wait for a read of standard input that may never end.
    std::process::exit(status.await?.into())
}

/// An error means that nothing was sent.
async fn fetch(options: &Options) -> Result<u8, BoxError> {
    let request = request::build(options).await?;
    let (body_path, head_path) = (options.output.as_deref(), options.dump_header.as_deref());
    let (mut output, head_output) = Output::open_both(body_path, head_path).await?;
    let log = Log::new(request.uri(), options);
    let client = client::build(options, request.uri(), output.is_staged(), &log)?;

    let method = request.method();
    let is_read = method.is_safe() || method.as_str() == "QUERY";
    let is_idempotent =
        is_read || (!options.read_only && matches!(*method, Method::PUT | Method::DELETE));
    let own_key = request.headers().get("idempotency-key").cloned();

    let started = Instant::now();
    let result = client.oneshot(request).await;
    let mut ending = log.ending();
    let saved = match result {
        Ok(response) => {
            let time_left = options
                .limits
                .retry_max_time
                .saturating_sub(started.elapsed());
            let limit = options
                .limits
                .max_time
                .saturating_sub(ending.elapsed)
                .min(time_left);
            // A body that has arrived waits for as long as its reader likes.
            let is_unlimited = options.resume || log.is_buffered();
            let limit = if is_unlimited { Duration::MAX } else { limit };
            save(response, output, limit, &log, &mut ending).await
        }
        Err(error) => match error.partial_body() {
            Some(partial) if options.output.is_some() => output
                .write(partial)
                .await
                .and_then(|()| output.keep_as_failed()),
            _ => Ok(()),
        },
    };
    let saved_head = match head_output.zip(log.last_head()) {
        Some((mut file, head)) => file.write(&head).await.and_then(|()| file.keep()),
        None => Ok(()),
    };
    if let Err(error) = saved.and(saved_head) {
        log.line(format_args!("fetch: cannot write the output: {error}"));
        ending.outcome = Outcome::PermanentFailure;
    }

    let is_repeatable = is_idempotent || ending.key.is_some();
    if ending.outcome == Outcome::RetryExhausted && !is_repeatable && ending.is_cut {
        ending.outcome = Outcome::NotIdempotent;
    }
    log.result(&ending);
    let has_own_key = own_key.is_some() && own_key == ending.key;
    Ok(match ending.outcome {
        Outcome::Success => 0,
        Outcome::PermanentFailure | Outcome::InDoubt => FAILURE,
        _ if is_idempotent || has_own_key || !ending.may_have_applied => TRY_AGAIN,
        _ => FAILURE,
    })
}

/// Writes the body out. What was not buffered may still break, or take longer than `limit`.
async fn save(
    response: Response<ResponseBody>,
    mut output: Output,
    limit: Duration,
    log: &Log,
    ending: &mut Ending,
) -> std::io::Result<()> {
    let (status, mut body) = (response.status(), response.into_body());
    log.begin_download(body.size_hint().exact());
    let copy = async {
        while let Some(frame) = body.frame().await {
            let data = match frame {
                Ok(frame) => frame.into_data().unwrap_or_default(),
                Err(error) => return Ok(Some(error)),
            };
            output.write(&data).await?;
            log.advance(data.len());
            // Otherwise a body that is always ready would keep out the time limit and signals.
            yield_now().await;
        }
        std::io::Result::Ok(None)
    };
    let broke = timeout(limit, copy)
        .await
        .unwrap_or_else(|elapsed| Ok(Some(elapsed.into())))?;
    if let Some(error) = broke.filter(|_| ending.outcome == Outcome::Success) {
        ending.error = error
            .downcast_ref()
            .map_or_else(|| Some(classify_error(&*error).kind()), Error::kind);
        match Report::of(&error) {
            Some(report) => {
                log.line(format_args!("fetch: {error}"));
                (ending.outcome, ending.retry_after) = (report.outcome(), report.retry_after());
            }
            None => {
                log.line("fetch: a live stream, or a body above 64 MiB, is not fetched again; see --resume");
                (ending.outcome, ending.is_cut) = (Outcome::RetryExhausted, true);
            }
        }
    }
    match ending.outcome {
        // The copy that the caller has is the current one.
        Outcome::Success if status == StatusCode::NOT_MODIFIED => Ok(()),
        Outcome::Success => output.keep(),
        _ => output.keep_as_failed(),
    }
}
