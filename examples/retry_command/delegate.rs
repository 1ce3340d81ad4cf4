//! Sparing the processes that the command did not start.
//!
//! After `helper & exec retry-command`, or with `> >(logger)`, this process has children from its
//! start. Their orphans could not be told from the command's. So it hands the work to a copy of
//! itself, which has no children.

use std::{env, io};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::process::Command;

use super::job::exit_status;
use crate::cli::signals::listen;

pub fn has_inherited_children() -> bool {
    wait(WaitOptions::NOHANG).is_ok()
}

/// Runs the copy, passes a signal on to it, and returns its exit status.
pub async fn run() -> io::Result<u8> {
    let signalled = listen()?;
    let mut copy = Command::new(env::current_exe()?)
        .arg("--delegated")
        .args(env::args_os().skip(1))
        .spawn()?;
    let status = tokio::select! {
        status = copy.wait() => return status.map(exit_status),
        status = signalled => status,
    };
    let pid = copy.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(i32::from(status) - 128)) {
        kill_process(pid, signal)?;
    }
    copy.wait().await.map(exit_status)
}

/// Makes the copy end if the process that started it is killed.
pub fn follow_parent() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
    Ok(())
}
