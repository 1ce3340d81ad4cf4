//! Fetches a list of URLs through whatever rate limit their servers have.
//!
//! ```sh
//! cargo run --example batch              # plain backoff beside pacing, on a server of its own
//! cargo run --example batch -- urls.txt  # or `-` for standard input
//! ```

mod demo;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use indicatif::{ProgressBar, ProgressStyle};
use rustls::{ClientConfig, RootCertStore};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_safe_retry::{Pacing, Policy, ResumeLayer, SafeRetryLayer};

/// So many calls exist at once. Pacing decides how many of them are sent.
const WORKERS: usize = 200;

/// Fetches each URL, and prints its status and its size. It exits with 1 if any has failed.
#[derive(Parser)]
#[command(name = "batch")]
struct Options {
    /// A file with one URL on each line, or - for standard input. Without it, a demonstration runs
    input: Option<PathBuf>,

    /// The most requests at once to one host
    #[arg(long, value_name = "N", default_value = "32", value_parser = clap::value_parser!(u16).range(1..))]
    max_in_flight: u16,
}

type Fetched = Result<(StatusCode, usize), BoxError>;

#[tokio::main]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("batch: {error}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether all URLs were fetched.
async fn run(options: Options) -> Result<bool, BoxError> {
    let Some(input) = &options.input else {
        return demo::run().await;
    };
    let text = read(input).map_err(|error| format!("cannot read {input:?}: {error}"))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let urls: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();

    let pacing = Pacing::new().max_in_flight(options.max_in_flight.into());
    let print = |url: &str, fetched: &Fetched| match fetched {
        Ok((status, size)) => writeln!(
            io::stdout(),
            "{} {size} {}",
            status.as_u16(),
            url.escape_debug()
        ),
        Err(error) => writeln!(io::stdout(), "error - {} ({error})", url.escape_debug()),
    };
    Ok(fetch_all(&urls, Policy::new().pacing(pacing), print).await? == urls.len())
}

fn read(input: &Path) -> io::Result<String> {
    match input == Path::new("-") {
        true => io::read_to_string(io::stdin()),
        false => std::fs::read_to_string(input),
    }
}

/// Tells `done` of each URL as it ends. Returns how many have had a status below 400.
async fn fetch_all(
    urls: &[&str],
    policy: Policy,
    done: impl Fn(&str, &Fetched) -> io::Result<()>,
) -> Result<usize, BoxError> {
    // Under the resuming layer, a request counts as in flight until its body has ended.
    let client = ServiceBuilder::new()
        .layer(ResumeLayer::new(policy.clone()))
        .layer(SafeRetryLayer::new(policy))
        .service(Client::builder(TokioExecutor::new()).build(connector()?));
    let fetch = async |url: &str| -> Fetched {
        let request = Request::get(url).body(String::new())?;
        let (head, mut body) = client.clone().oneshot(request).await?.into_parts();
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            size += frame?.data_ref().map_or(0, |data| data.len());
        }
        Ok((head.status, size))
    };

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {per_sec:1}  {eta} left")?;
    let bar = ProgressBar::new(urls.len() as u64).with_style(style);
    bar.enable_steady_tick(Duration::from_millis(250));
    let calls = stream::iter(urls).map(async |url| (url, fetch(url).await));
    let (mut calls, mut successes) = (calls.buffer_unordered(WORKERS), 0);
    while let Some((url, fetched)) = calls.next().await {
        bar.suspend(|| done(url, &fetched))?;
        bar.inc(1);
        successes += usize::from(fetched.is_ok_and(|(status, _)| status.as_u16() < 400));
    }
    bar.finish_and_clear();
    Ok(successes)
}

fn connector() -> Result<HttpsConnector<HttpConnector>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(
        deprecated,
        reason = "ring has no post-quantum algorithms, but it builds quickly"
    )]
    let provider = rustls::crypto::ring::default_provider().into();
    let tls =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls = tls.with_root_certificates(roots).with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls);
    Ok(connector.https_or_http().enable_all_versions().build())
}
