//! A large value whose drop code exists only where one is made.
//!
//! The compiler else copies that code to each module that holds such a value, and links it even into a
//! program that makes none. A trait object would prevent that too, but costs a call at each use.

use std::mem::ManuallyDrop;
use std::ops::Deref;

#[derive(Clone)]
pub(crate) struct Erased<T> {
    /// Present until this is dropped.
    value: ManuallyDrop<Option<T>>,
    clear: fn(&mut Option<T>),
}

impl<T> Erased<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(Some(value)),
            clear: |value| *value = None,
        }
    }
}

impl<T> Deref for Erased<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only a drop clears it")
    }
}

impl<T> Drop for Erased<T> {
    fn drop(&mut self) {
        (self.clear)(&mut self.value);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::Erased;

    #[test]
    fn each_clone_drops_its_value() {
        let value = Arc::new(());
        let first = Erased::new(value.clone());
        let second = first.clone();
        drop(first);
        assert_eq!(Arc::strong_count(&second), 2);
        drop(second);
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
