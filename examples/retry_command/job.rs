//! One run of the command, which leaves no process behind however it ends.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, wait};
use tokio::signal::unix::{SignalKind, signal};

/// After SIGTERM, a process has this many steps to flush its output and leave.
const GRACE_STEPS: u32 = 100;
const STEP: Duration = Duration::from_millis(10);

/// Runs the command for its exit status. All children of this process count as the command's.
pub async fn run(words: &[OsString]) -> io::Result<u8> {
    // Orphans become our children, so even one that leaves the process group can be found.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;

    let mut exits = signal(SignalKind::child())?;
    let mut child = Command::new(&words[0])
        .args(&words[1..])
        .stdin(Stdio::null())
        .process_group(0)
        .spawn()?;
    let _group = Group(Pid::from_child(&child));
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(exit_status(status));
        }
        exits.recv().await;
    }
}

/// The status as a shell gives it.
pub fn exit_status(status: ExitStatus) -> u8 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}

struct Group(Pid);

impl Drop for Group {
    /// Blocks, because the next attempt must not start while this one runs.
    fn drop(&mut self) {
        for step in 0..2 * GRACE_STEPS {
            match step {
                0 => self.signal(Signal::TERM),
                GRACE_STEPS.. => self.signal(Signal::KILL),
                _ => {}
            }
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            let has_children = wait(WaitOptions::NOHANG).is_ok();
            if !has_children {
                break;
            }
            thread::sleep(STEP);
        }
        // Without a subreaper, orphans in the group are no children of ours.
        if cfg!(not(target_os = "linux")) {
            self.signal(Signal::KILL);
        }
    }
}

impl Group {
    /// A process may be gone already, so errors say nothing.
    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.0, signal);
        for stray in strays(self.0) {
            let _ = kill_process(stray, signal);
        }
    }
}

/// Our children outside `group`, where there is a `/proc` to tell.
fn strays(group: Pid) -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(move |entry| {
            let stat = fs::read(entry.ok()?.path().join("stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            let pid = |text: &str| Pid::from_raw(text.parse().ok().filter(|number| *number > 0)?);
            // `pid (name) state parent group ...`, where the name may hold anything.
            let mut after_name = stat.rsplit_once(") ")?.1.split(' ').skip(1).map(pid);
            let is_stray =
                after_name.next()? == Some(getpid()) && after_name.next()? != Some(group);
            pid(stat.split(' ').next()?).filter(|_| is_stray)
        })
}
