//! Ending on a signal, whatever the command is doing.

use std::io;
use std::time::Duration;

/// Runs `job` for its exit status. A signal drops it, so that its destructors clean up.
///
/// If the job is stuck in a blocking call, such as a write to a full standard error, the process
/// exits after the `grace` period.
pub async fn until_signal(job: impl Future<Output = u8>, grace: Duration) -> io::Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let signal = {
        let _inside = runtime.enter();
        listen()?
    };
    let (sender, signalled) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let status = runtime.block_on(signal);
        let _ = sender.send(status);
        std::thread::sleep(grace);
        std::process::exit(status.into());
    });
    tokio::select! {
        biased;
        Ok(status) = signalled => Ok(status),
        status = job => Ok(status),
    }
}

/// The exit status for the first signal that comes.
#[cfg(unix)]
pub fn listen() -> io::Result<impl Future<Output = u8>> {
    use tokio::signal::unix::{SignalKind, signal};

    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::quit(),
    ];
    // A shell's `&` ignores these two, to shield a job from the keyboard. Without a terminal there is
    // none, so whoever sends one means it.
    let keyboard = [SignalKind::interrupt(), SignalKind::quit()];
    let is_headless_job = keyboard.iter().all(|kind| is_ignored(kind.as_raw_value()))
        && std::fs::File::open("/dev/tty").is_err();
    let is_heard = |kind: &SignalKind| {
        !is_ignored(kind.as_raw_value()) || (is_headless_job && keyboard.contains(kind))
    };
    let mut streams = Vec::new();
    for kind in kinds.into_iter().filter(is_heard) {
        streams.push((signal(kind)?, 128 + kind.as_raw_value() as u8));
    }
    Ok(std::future::poll_fn(move |cx| {
        let arrived = streams
            .iter_mut()
            .find_map(|(stream, status)| stream.poll_recv(cx).is_ready().then_some(*status));
        arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    }))
}

#[cfg(not(unix))]
pub fn listen() -> io::Result<impl Future<Output = u8>> {
    Ok(async {
        match tokio::signal::ctrl_c().await {
            Ok(()) => 130,
            Err(_) => std::future::pending().await,
        }
    })
}

/// Whether the parent has set this signal to be ignored, as `nohup` does. Only
/// Linux's `/proc` tells.
#[cfg(unix)]
fn is_ignored(number: i32) -> bool {
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
