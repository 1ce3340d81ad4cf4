//! One copy of something for each thread, so that threads do not fight over a cache line.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Threads beyond this many share shards, which costs only time.
const SHARDS: usize = 8;

pub(crate) struct Sharded<T>([Padded<T>; SHARDS]);

/// Processors fetch cache lines in pairs.
#[repr(align(128))]
struct Padded<T>(T);

impl<T> Sharded<T> {
    pub(crate) fn new(mut make: impl FnMut() -> T) -> Self {
        Self(std::array::from_fn(|_| Padded(make())))
    }

    pub(crate) fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
        &self.0[NUMBER.with(|number| number % SHARDS)].0
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|shard| &shard.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::thread;

    use super::*;

    #[test]
    fn any_number_of_threads_spread_over_the_shards() {
        let mut numbers = 0..;
        let sharded = Sharded::new(|| numbers.next());
        let own = |_| thread::scope(|scope| scope.spawn(|| *sharded.own()).join().unwrap());
        assert_eq!((0..200).map(own).collect::<HashSet<_>>().len(), SHARDS);
    }
}
