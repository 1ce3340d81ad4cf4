//! What a response holds until its body has ended.
//!
//! A body that is being read is work for the server, so it keeps its place under `max_in_flight`. One
//! that nobody reads must give the place up: a batch that collects its responses first, and reads them
//! afterwards, would otherwise wait for itself.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::balance::endpoint::OpenStream;
use super::pacing::Slot;
use crate::rt::{Alarm, Instant, after};
use crate::sync::lock;

/// A body gives up its place when no read of it has been pending for this long.
const UNREAD_FOR: Duration = Duration::from_secs(1);

/// A request extension with which an outer layer offers to keep the [`OpenResponse`] until the body ends.
#[derive(Clone, Copy)]
pub(crate) struct FollowsBody;

/// Counts an attempt as in flight until this is dropped. Public in name only.
#[derive(Clone)]
pub struct OpenResponse(Vec<Arc<Open>>);

/// What one retry layer holds.
struct Open {
    place: Mutex<Option<Place>>,
    _stream: Option<OpenStream>,
}

struct Place {
    /// Without its type, so that a program without pacing does not link the code that frees it.
    _slot: Box<dyn Send>,
    last_read: Instant,
    /// The task whose read is pending.
    reader: Option<Waker>,
    alarm: Alarm,
}

struct AlarmWaker(Weak<Open>);

impl OpenResponse {
    pub(super) fn new(slot: Option<Slot>, stream: Option<OpenStream>) -> Self {
        let place = slot.map(|slot| Place {
            _slot: Box::new(slot),
            last_read: Instant::now(),
            reader: None,
            alarm: Alarm::default(),
        });
        let open = Arc::new(Open {
            place: Mutex::new(place),
            _stream: stream,
        });
        open.check();
        Self(vec![open])
    }

    /// Adds what an inner retry layer holds for the same response.
    pub(crate) fn with(mut self, inner: Option<Self>) -> Self {
        self.0
            .append(&mut inner.map_or(Vec::new(), |inner| inner.0));
        self
    }

    /// Records a poll of the body. If that was pending, `reader` is the task that waits.
    pub(crate) fn record_read(&self, reader: Option<&Waker>) {
        for open in &self.0 {
            if let Some(place) = &mut *lock(&open.place) {
                (place.last_read, place.reader) = (Instant::now(), reader.cloned());
            }
        }
    }
}

impl Open {
    /// Gives up the place if the body is unread, and otherwise sets the alarm for the next check.
    fn check(self: &Arc<Self>) {
        let mut guard = lock(&self.place);
        let Some(place) = &mut *guard else {
            return;
        };
        // A pending read may have been dropped. Its task is woken, and polls again only if it was not.
        let (reader, now) = (place.reader.take(), Instant::now());
        if reader.is_some() {
            place.last_read = now;
        }
        let (due, waker) = (after(place.last_read, UNREAD_FOR), || {
            Arc::new(AlarmWaker(Arc::downgrade(self))).into()
        });
        place.alarm.join();
        let is_watched = due > now && place.alarm.ring_by(now, due, waker);
        let unread = guard.take_if(|_| !is_watched);
        // Both of these wake other tasks, so they come after the lock.
        drop(guard);
        drop(unread);
        reader.into_iter().for_each(Waker::wake);
    }
}

impl Wake for AlarmWaker {
    fn wake(self: Arc<Self>) {
        if let Some(open) = self.0.upgrade() {
            open.check();
        }
    }
}

opaque_debug!(OpenResponse);
