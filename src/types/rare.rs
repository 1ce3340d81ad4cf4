//! A box that most calls leave empty.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// An `Option<Box<T>>` that is quick to drop while it is empty.
///
/// The compiler drops a plain one through a function that it does not inline, and a call has many.
pub(crate) struct Rare<T>(ManuallyDrop<Option<Box<T>>>);

impl<T> Default for Rare<T> {
    #[inline]
    fn default() -> Self {
        None.into()
    }
}

impl<T> From<Option<T>> for Rare<T> {
    #[inline]
    fn from(value: Option<T>) -> Self {
        Self(ManuallyDrop::new(value.map(Box::new)))
    }
}

impl<T> Deref for Rare<T> {
    type Target = Option<Box<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Rare<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> Drop for Rare<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_some() {
            clear(&mut self.0);
        }
    }
}

#[cold]
#[inline(never)]
fn clear<T>(slot: &mut Option<T>) {
    *slot = None;
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn its_value_is_dropped_with_it() {
        let counted = Rc::new(());
        let rare = Rare::from(Some(counted.clone()));
        assert_eq!(Rc::strong_count(&counted), 2);
        drop(rare);
        assert_eq!(Rc::strong_count(&counted), 1);
    }
}
