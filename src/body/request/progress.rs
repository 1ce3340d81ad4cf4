//! How far an upload has come, as well as the layer can tell.

use std::time::Duration;

use crate::rt::{Instant, after};

/// An upload that moves at this many bytes a second is not cut by the default timeouts.
const SLOWEST_RATE: u64 = 64 << 10;

/// What a transport and both ends' sockets may hold, besides the frame that is being sent.
const MAX_BUFFERED: u64 = 16 << 20;

/// What is read this soon after the first poll only fills the transport's buffers.
const FIRST_BURST: Duration = Duration::from_millis(100);

/// The progress of one attempt's body.
///
/// The layer sees when the transport takes bytes, but not when they leave. So it assumes the slowest
/// rate that it promises to tolerate.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// How many bytes the transport has taken.
    pub(crate) bytes: u64,
    /// When it last took some, after its first burst.
    last_read: Option<Instant>,
    /// When all of them will have left at the slowest rate.
    sent_by: Option<Instant>,
}

impl Progress {
    /// The progress of a body in memory, which the transport takes whole.
    pub(crate) fn in_memory(bytes: u64, started: Instant) -> Self {
        let sent_by = (bytes >= SLOWEST_RATE).then(|| after(started, time_to_send(bytes)));
        Self {
            bytes,
            last_read: None,
            sent_by,
        }
    }

    pub(super) fn record(&mut self, bytes: usize, first_polled: Instant, now: Instant) {
        let bytes = bytes as u64;
        self.bytes = self.bytes.saturating_add(bytes);
        if bytes > 0 && now != first_polled && now - first_polled >= FIRST_BURST {
            self.last_read = Some(now);
        }
        let backlog = self.sent_by.map_or(Duration::ZERO, |sent_by| sent_by - now);
        let backlog = backlog.min(time_to_send(MAX_BUFFERED));
        self.sent_by = Some(after(now, backlog + time_to_send(bytes)));
    }

    /// Until when a body of at least 64 KiB may still be on its way. Smaller ones get no extra time.
    pub(crate) fn sent_by(self) -> Option<Instant> {
        self.sent_by.filter(|_| self.bytes >= SLOWEST_RATE)
    }

    /// The last time at which the upload has moved, or is assumed to move.
    pub(crate) fn latest(self) -> Option<Instant> {
        self.last_read.max(self.sent_by())
    }
}

fn time_to_send(bytes: u64) -> Duration {
    let nanos = (bytes % SLOWEST_RATE * 1_000_000_000).div_ceil(SLOWEST_RATE);
    Duration::from_secs(bytes / SLOWEST_RATE) + Duration::from_nanos(nanos)
}
