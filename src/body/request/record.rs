//! The frames of a stream that are kept for a retry, and what they cost.

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;

use crate::policy::Lease;

/// What a frame or a trailer costs beyond its bytes: its place in a list that grows by doubling,
/// its reference count, and the allocator's rounding.
const OVERHEAD: usize = 160;

/// This much overhead is free, so that a body of exactly the limit fits if it has few frames.
const ALLOWANCE: usize = 8 << 10;

/// A frame below this size is often a slice that would keep a far larger buffer alive.
const SMALL: usize = 1 << 10;

pub(super) struct Record {
    pieces: Vec<Piece>,
    lease: Lease,
    allowance: usize,
}

enum Piece {
    Data(Bytes),
    Trailers(Box<HeaderMap>),
}

impl Record {
    pub(super) fn new(lease: Lease) -> Self {
        Self {
            pieces: Vec::new(),
            lease,
            allowance: ALLOWANCE,
        }
    }

    pub(super) fn get(&self, index: usize) -> Option<Frame<Bytes>> {
        Some(match self.pieces.get(index)? {
            Piece::Data(data) => Frame::data(data.clone()),
            Piece::Trailers(trailers) => Frame::trailers(HeaderMap::clone(trailers)),
        })
    }

    /// Keeps `frame`, unless that would pass a limit.
    pub(super) fn push(&mut self, frame: &mut Frame<Bytes>) -> bool {
        let piece = if let Some(data) = frame.data_mut() {
            let capacity = capacity(data);
            let compact = data.len() < SMALL || capacity / 2 > data.len();
            let keep = || {
                if compact {
                    Bytes::copy_from_slice(data)
                } else {
                    data.clone()
                }
            };
            let cost = if compact { data.len() } else { capacity };
            self.pay(cost, 1).then(keep).map(Piece::Data)
        } else {
            frame.trailers_ref().and_then(|trailers| {
                let fields = trailers
                    .iter()
                    .map(|(name, value)| name.as_str().len() + value.len());
                let fits = self.pay(fields.sum(), 1 + trailers.len());
                fits.then(|| Piece::Trailers(Box::new(trailers.clone())))
            })
        };
        piece.map(|piece| self.pieces.push(piece)).is_some()
    }

    fn pay(&mut self, bytes: usize, items: usize) -> bool {
        let overhead = items * OVERHEAD;
        let free = overhead.min(self.allowance);
        self.allowance -= free;
        self.lease.grow(bytes.saturating_add(overhead - free))
    }
}

/// The size of the buffer behind `data`, which only its sole owner can learn.
fn capacity(data: &mut Bytes) -> usize {
    let capacity;
    (capacity, *data) = match std::mem::take(data).try_into_mut() {
        Ok(mut unique) => {
            // Room before the data shows only once it is reclaimed, which fails if there is little.
            let _ = unique.try_reclaim(unique.len() + 2);
            (unique.capacity(), unique.freeze())
        }
        Err(shared) => (shared.len(), shared),
    };
    capacity
}
