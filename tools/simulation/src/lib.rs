//! Loads on paused time, with fixed seeds, through the real layers.
//!
//! The program `report` prints their figures, and the tests hold those figures to their bounds.

pub mod fleet;
pub mod model;
pub mod outages;
pub mod pacing;
