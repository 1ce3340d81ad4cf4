//! Runs any command under `Policy::run`. For Unix.
//!
//! ```sh
//! cargo run --example retry-command -- --attempts 3 --retry-on 75 -- ./sync.sh
//! ```

#[cfg(unix)]
#[path = "../cli/mod.rs"]
mod cli;
#[cfg(unix)]
mod command;
#[cfg(unix)]
mod job;

use std::io;
use std::process::ExitCode;

#[cfg(unix)]
#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<ExitCode> {
    cli::until_signal(command::run(clap::Parser::parse()))
        .await
        .map(ExitCode::from)
}

#[cfg(not(unix))]
fn main() -> io::Result<ExitCode> {
    Err(io::Error::other(
        "retry-command needs the process groups of Unix",
    ))
}
