//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use http::{Method, StatusCode};

use crate::cli::{Limits, time_limit};

/// Makes one HTTP or HTTPS request, and retries it only when that is safe. It follows no redirect.
///
/// Exit status: 0 for success, 2 for wrong usage, 75 if the failure is transient and running the
/// same command again is safe, and 1 otherwise.
#[derive(clap::Parser)]
#[command(name = "fetch")]
pub struct Options {
    // This and the headers are parsed later, since clap's errors would repeat their secrets.
    pub url: String,

    /// The method [default: GET; POST with -d; PUT with -T]
    #[arg(short = 'X', long = "request")]
    pub method: Option<Method>,

    /// 'Name: value', or @FILE with one header a line, which keeps tokens off the command line
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    pub headers: Vec<OsString>,

    /// The request body
    #[arg(
        short,
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "upload"
    )]
    pub data: Option<OsString>,

    /// A streamed request body: a file is reopened for each attempt, and - (standard input) is recorded
    #[arg(short = 'T', long = "upload-file", value_name = "FILE")]
    pub upload: Option<PathBuf>,

    /// Where the body goes on success; a failing answer goes to FILE.failed [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Where the last response's head goes
    #[arg(short = 'D', long, value_name = "FILE")]
    pub dump_header: Option<PathBuf>,

    /// Statuses that count as success besides 2xx, such as 304,404
    #[arg(long, value_name = "CODES", value_delimiter = ',', value_parser = |code: &str| code.trim().parse::<StatusCode>())]
    pub success: Vec<StatusCode>,

    /// A PEM file of extra root certificates
    #[arg(long, value_name = "FILE")]
    pub cacert: Option<PathBuf>,

    #[command(flatten)]
    pub limits: Limits,

    /// The time for making a connection; 0 is no limit
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = time_limit)]
    pub connect_timeout: Duration,

    /// Retry any request that provably never arrived
    #[arg(long)]
    pub retry_unsent: bool,

    /// Give an unsafe request an Idempotency-Key; only for servers that honour it
    #[arg(long)]
    pub generate_key: bool,

    /// Repeat PUT and DELETE only with a key
    #[arg(long)]
    pub read_only: bool,

    /// Stream the download, and continue it after a break or a stall of --max-time
    #[arg(long)]
    pub resume: bool,
}
