//! Buffers for copies that are almost never used.

use std::cell::RefCell;
use std::mem;
use std::ops::Deref;

/// A thread keeps at most this many free buffers, of at most this size: 48 KiB in all.
const MAX_FREE: usize = 6;
pub(super) const MAX_SIZE: usize = 8 << 10;

thread_local! {
    static FREE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that may be borrowed from its thread, and then goes back when it is dropped.
///
/// A request that is not repeatable is saved only in case an attempt is proven to have had no
/// effect. With borrowed buffers, that costs it no allocation.
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    is_borrowed: bool,
}

impl Scratch {
    #[inline]
    pub(crate) fn copy_of(bytes: &[u8], may_borrow: bool) -> Self {
        Self::new(bytes.len(), may_borrow, |copy| {
            copy.extend_from_slice(bytes)
        })
    }

    /// The `size` bytes that `fill` appends to an empty buffer.
    #[inline(always)]
    pub(crate) fn new(size: usize, may_borrow: bool, fill: impl FnOnce(&mut Vec<u8>)) -> Self {
        let is_borrowed = may_borrow && size <= MAX_SIZE;
        let mut bytes = if is_borrowed {
            borrow(size)
        } else {
            Vec::with_capacity(size)
        };
        fill(&mut bytes);
        Self { bytes, is_borrowed }
    }
}

#[inline]
fn borrow(size: usize) -> Vec<u8> {
    let free = FREE.try_with(|free| free.borrow_mut().pop()).ok().flatten();
    // Rounded up, so that heads and bodies of similar sizes can use each other's buffers.
    free.filter(|bytes| bytes.capacity() >= size)
        .unwrap_or_else(|| Vec::with_capacity(size.next_power_of_two()))
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if self.is_borrowed {
            self.bytes.clear();
            // A thread that is ending has no list, and the buffer is simply freed.
            let _ = FREE.try_with(|free| {
                let mut free = free.borrow_mut();
                if free.len() < MAX_FREE {
                    free.push(mem::take(&mut self.bytes));
                }
            });
        }
    }
}
