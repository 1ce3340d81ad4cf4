//! Buffers for copies that are almost never used.

use std::cell::RefCell;
use std::mem;
use std::ops::{Deref, DerefMut};

/// A thread keeps at most this many free buffers, of at most this size: 256 KiB in all.
const MAX_FREE: usize = 32;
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
    pub(crate) fn with_capacity(size: usize, may_borrow: bool) -> Self {
        let is_borrowed = may_borrow && size <= MAX_SIZE;
        let bytes = if is_borrowed {
            let free = FREE.try_with(|free| free.borrow_mut().pop());
            let mut bytes = free.ok().flatten().unwrap_or_default();
            bytes.reserve_exact(size);
            bytes
        } else {
            Vec::with_capacity(size)
        };
        Self { bytes, is_borrowed }
    }
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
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
