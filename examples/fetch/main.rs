//! An HTTP client for scripts, which retries only when that is safe. See `docs/commands.md`.
//!
//! ```sh
//! cargo run --features rustls --example fetch -- -o page.html http://localhost:8080/
//! ```

#[path = "../cli/mod.rs"]
mod cli;
mod client;
mod headers;
mod log;
mod options;
mod output;
mod request;

use std::time::Duration;

use clap::Parser;
use http::{Method, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};
use tower::{BoxError, ServiceExt};
use tower_safe_retry::{Error, Outcome, Report, classify_error};

use self::client::ResponseBody;
use self::log::{Ending, Log};
use self::options::Options;
use self::output::Output;

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
/// `EX_TEMPFAIL`: running the same command again is safe, and may succeed.
const TRY_AGAIN: u8 = 75;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let options = Options::parse();
    let status = cli::until_signal(async {
        fetch(&options).await.unwrap_or_else(|error| {
            cli::log(format_args!("fetch: {error}"));
            USAGE
        })
    });
    // Returning would wait for a read of standard input that may never end.
    std::process::exit(status.await?.into())
}

/// An error means that nothing was sent.
async fn fetch(options: &Options) -> Result<u8, BoxError> {
    let request = request::build(options).await?;
    let mut output = Output::open(options.output.as_deref())?;
    let head_output = options
        .dump_header
        .as_deref()
        .map(|path| Output::open(Some(path)))
        .transpose()?;
    let log = Log::new(request.uri(), options);
    let client = client::build(options, request.uri(), &log)?;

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
            let limit = if options.resume { Duration::MAX } else { limit };
            save(response, output, limit, &log, &mut ending).await
        }
        Err(error) => match error.partial_body() {
            Some(partial) if options.output.is_some() => {
                output.write(partial).and_then(|()| output.keep_as_failed())
            }
            _ => Ok(()),
        },
    };
    let saved_head = head_output
        .zip(log.last_head())
        .map_or(Ok(()), |(mut file, head)| {
            file.write(&head)?;
            file.keep()
        });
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
        Outcome::PermanentFailure => FAILURE,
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
    let (status, mut body, started) = (response.status(), response.into_body(), Instant::now());
    log.begin_download(body.size_hint().exact());
    let broke = loop {
        match timeout(limit.saturating_sub(started.elapsed()), body.frame()).await {
            Ok(None) => break None,
            Ok(Some(Ok(frame))) => {
                let data = frame.into_data().unwrap_or_default();
                output.write(&data)?;
                log.advance(data.len());
            }
            Ok(Some(Err(error))) => break Some(error),
            Err(elapsed) => break Some(elapsed.into()),
        }
    };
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
                log.line("fetch: a body above 64 MiB is not fetched again; use --resume");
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
