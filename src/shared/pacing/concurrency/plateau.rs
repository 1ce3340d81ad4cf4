//! Finds a server that has become slow at any load.
//!
//! In a queue, an answer takes longer the more attempts are ahead of it. If answers take the same time at very
//! different loads, a limit does not help. It would hold calls for good, since it grows only with quick answers.

/// Answers take the same time if so many in a row differ by at most this factor.
const SAME_TIME: (u32, f64) = (8, 1.125);
/// Loads are very different from this factor, and this number on top of it. A small load varies as much by chance.
const OTHER_LOAD: (f64, f64) = (1.5, 16.0);

/// The latest answers that have taken the same time.
#[derive(Default)]
pub(super) struct Plateau {
    answers: u32,
    /// The least and the most.
    load: [f64; 2],
    took: [f64; 2],
}

impl Plateau {
    /// Adds an answer that `took` so long at this `load`. If the load does not matter, returns the highest.
    pub(super) fn add(&mut self, load: f64, took: f64) -> Option<f64> {
        let widen = |[least, most]: [f64; 2], value: f64| [least.min(value), most.max(value)];
        (self.load, self.took) = (widen(self.load, load), widen(self.took, took));
        if self.took[1] >= SAME_TIME.1 * self.took[0] {
            (self.answers, self.load, self.took) = (0, [load; 2], [took; 2]);
        }
        self.answers = self.answers.saturating_add(1);
        let [least, most] = self.load;
        (self.answers >= SAME_TIME.0 && most >= OTHER_LOAD.0 * least + OTHER_LOAD.1).then_some(most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What it finds as the load grows from 10 to 100, where an answer `takes` so long.
    fn found(takes: impl Fn(f64) -> f64) -> Option<f64> {
        let mut plateau = Plateau::default();
        let mut loads = (10..100).map(f64::from);
        loads.find_map(|load| plateau.add(load, takes(load)))
    }

    #[test]
    fn only_a_latency_that_does_not_grow_with_the_load_is_one() {
        assert_eq!(found(|_| 4.0), Some(31.0));
        assert_eq!(found(|load| 0.1 + load / 100.0), None);
    }
}
