//! Room for the bytes of a request's head. Most calls need no allocation for it.

use std::cell::Cell;
use std::mem;

pub(super) const INLINE: usize = 80;
/// Enough for the head of most requests.
const USUAL: usize = 512;

thread_local! {
    /// A buffer of the usual size, which an earlier call has left.
    static SPARE: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(super) enum Buffer {
    #[default]
    Empty,
    Inline([u8; INLINE]),
    Heap(Reusable),
}

pub(super) struct Reusable(Box<[u8]>);

impl Buffer {
    /// One of the usual size, which holds any bytes.
    pub(super) fn usual() -> Self {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        spare.map_or_else(|| Self::new(USUAL), |it| Self::Heap(Reusable(it)))
    }

    /// One that has room for this `length`, and little more.
    pub(super) fn new(length: usize) -> Self {
        match length {
            ..=INLINE => Self::Inline([0; INLINE]),
            _ => Self::Heap(Reusable(vec![0; length].into())),
        }
    }

    /// Gives back the room beyond this `length`.
    pub(super) fn shrink_to(&mut self, length: usize) {
        if self.as_slice().len() > length.max(INLINE) {
            let mut exact = Self::new(length);
            exact.as_mut_slice()[..length].copy_from_slice(&self.as_slice()[..length]);
            *self = exact;
        }
    }

    pub(super) fn as_slice(&self) -> &[u8] {
        match self {
            Self::Empty => &[],
            Self::Inline(bytes) => bytes,
            Self::Heap(bytes) => &bytes.0,
        }
    }

    pub(super) fn as_mut_slice(&mut self) -> &mut [u8] {
        match self {
            Self::Empty => &mut [],
            Self::Inline(bytes) => bytes,
            Self::Heap(bytes) => &mut bytes.0,
        }
    }
}

impl Drop for Reusable {
    fn drop(&mut self) {
        if self.0.len() == USUAL {
            let _ = SPARE.try_with(|spare| spare.set(Some(mem::take(&mut self.0))));
        }
    }
}
