//! Bounds on the figures of the simulation.

mod fleet;
mod no_harm;
mod paced;
mod replicas;
mod retries;

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
