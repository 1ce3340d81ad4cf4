//! A config is kept as the calls of setters that its keys stand for. So it needs no types of its own,
//! and a key that is absent changes nothing.

use std::sync::Arc;

use super::field::{Field, Result, Table};

/// In the order in which they apply. They hold only checked data, so none can fail.
#[derive(Clone, Default)]
pub(super) struct Changes<T>(Vec<Arc<dyn Fn(T) -> T + Send + Sync>>);

/// Turns the keys of one table into changes of a `T`.
pub(super) struct Reader<'a, T> {
    pub(super) table: &'a mut Table,
    pub(super) changes: Changes<T>,
}

impl<T> Changes<T> {
    pub(super) fn apply(&self, target: T) -> T {
        self.0.iter().fold(target, |target, change| change(target))
    }
}

impl<'a, T: 'static> Reader<'a, T> {
    pub(super) fn new(table: &'a mut Table) -> Self {
        let changes = Changes(Vec::new());
        Self { table, changes }
    }

    /// Reads a key, and if it is there, adds the change that `set` makes with its value.
    pub(super) fn key<V: Clone + Send + Sync + 'static>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(Field) -> Result<V>,
        set: fn(T, V) -> T,
    ) -> Result<Option<V>> {
        let value = self.table.get(name, read)?;
        Ok(value.inspect(|value| self.change(value.clone(), set)))
    }

    pub(super) fn change<V: Clone + Send + Sync + 'static>(
        &mut self,
        value: V,
        set: fn(T, V) -> T,
    ) {
        let change = move |target| set(target, value.clone());
        self.changes.0.push(Arc::new(change));
    }
}

/// Reads keys that have the name of their setter on `$target`, each with the function after it.
macro_rules! setters {
    ($reader:expr, $target:ident { $($name:ident: $read:expr,)+ }) => {
        $($reader.key(stringify!($name), $read, $target::$name)?;)+
    };
}
pub(super) use setters;
