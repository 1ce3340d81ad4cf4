//! The frames of a stream that are kept for a retry, and what they cost.
//!
//! The memory that recordings really hold stays within twice the limits. A frame keeps its whole buffer
//! alive, so the layer copies it, unless it has at least 1 KiB and fills half of a buffer that it alone
//! owns. Each frame also counts 160 bytes toward the limits, after the first 8 KiB of such bookkeeping.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use smallvec::SmallVec;

use crate::shared::MemoryLease;

/// What a frame or a trailer costs beyond its bytes: its place in a list that grows by doubling,
/// its reference count, and the allocator's rounding.
const OVERHEAD: usize = 160;

/// This much overhead is free, so that a body of exactly the limit fits if it has few frames.
const ALLOWANCE: usize = 8 << 10;

/// A frame below this size is quicker to copy than to examine.
const SMALL: usize = 1 << 10;

/// The frames of a stream, in order. Its `lease` always covers what they cost.
pub(super) struct ReplayBuffer {
    frames: SmallVec<[SavedFrame; 1]>,
    lease: MemoryLease,
    allowance: usize,
}

enum SavedFrame {
    Data(Bytes),
    Trailers(Box<HeaderMap>),
}

impl ReplayBuffer {
    pub(super) fn new(lease: MemoryLease) -> Self {
        Self {
            frames: SmallVec::new(),
            lease,
            allowance: ALLOWANCE,
        }
    }

    pub(super) fn get(&self, index: usize) -> Option<Frame<Bytes>> {
        Some(match self.frames.get(index)? {
            SavedFrame::Data(data) => Frame::data(data.clone()),
            SavedFrame::Trailers(trailers) => Frame::trailers(HeaderMap::clone(trailers)),
        })
    }

    /// Keeps `frame`, unless that would pass a limit.
    ///
    /// A slice keeps its whole buffer alive, so it is copied unless that is known to be little more.
    pub(super) fn push(&mut self, frame: &mut Frame<Bytes>, is_in_memory: bool) -> bool {
        let saved = if let Some(data) = frame.data_mut() {
            let length = data.len();
            let kept = match length {
                ..SMALL => None,
                _ => capacity(data).or(is_in_memory.then_some(length)),
            };
            match kept.filter(|capacity| capacity / 2 <= length) {
                Some(capacity) => self.reserve(capacity, 1).then(|| data.clone()),
                None => self
                    .reserve(length, 1)
                    .then(|| Bytes::copy_from_slice(data)),
            }
            .map(SavedFrame::Data)
        } else {
            frame.trailers_ref().and_then(|trailers| {
                let fields = trailers
                    .iter()
                    .map(|(name, value)| name.as_str().len() + value.len());
                let fits = self.reserve(fields.sum(), 1 + trailers.len());
                fits.then(|| SavedFrame::Trailers(Box::new(copy(trailers))))
            })
        };
        saved.map(|saved| self.frames.push(saved)).is_some()
    }

    fn reserve(&mut self, bytes: usize, items: usize) -> bool {
        let overhead = items * OVERHEAD;
        let free = overhead.min(self.allowance);
        self.allowance -= free;
        self.lease.grow(bytes.saturating_add(overhead - free))
    }
}

/// The size of the buffer behind `data`, which only its sole owner can learn.
fn capacity(data: &mut Bytes) -> Option<usize> {
    let capacity;
    (capacity, *data) = match std::mem::take(data).try_into_mut() {
        Ok(mut unique) => {
            // Room before the data shows only once it is reclaimed, which fails if there is little.
            let _ = unique.try_reclaim(unique.len() + 2);
            (Some(unique.capacity()), unique.freeze())
        }
        Err(shared) => (None, shared),
    };
    capacity
}

/// Trailers whose values share no buffer with the original.
fn copy(trailers: &HeaderMap) -> HeaderMap {
    let mut trailers = trailers.clone();
    for value in trailers.values_mut() {
        if let Ok(mut own) = HeaderValue::from_bytes(value.as_bytes()) {
            own.set_sensitive(value.is_sensitive());
            *value = own;
        }
    }
    trailers
}
