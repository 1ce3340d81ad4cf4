//! Runs any command under `Policy::run`. For Unix.
//!
//! ```sh
//! cargo run --example retry-command -- --attempts 3 --retry-on 75 -- ./sync.sh
//! ```
//!
//! The command writes straight to the output. Processes that it has not started are spared, such as the
//! reader in `> >(logger)`.

#[cfg(unix)]
mod cli;
#[cfg(unix)]
mod retry_command {
    pub mod command;
    pub mod delegate;
    pub mod job;
}

use std::io;
use std::process::ExitCode;

#[cfg(unix)]
#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<ExitCode> {
    use self::retry_command::{command, delegate};

    let options: command::Options = clap::Parser::parse();
    if options.delegated {
        delegate::follow_parent()?;
    } else if delegate::has_inherited_children() {
        return delegate::run().await.map(ExitCode::from);
    }
    // Longer than it takes to end a command that ignores SIGTERM.
    let grace = std::time::Duration::from_secs(4);
    cli::signals::until_signal(command::run(options), grace)
        .await
        .map(ExitCode::from)
}

#[cfg(not(unix))]
fn main() -> io::Result<ExitCode> {
    Err(io::Error::other(
        "retry-command needs the process groups of Unix",
    ))
}
