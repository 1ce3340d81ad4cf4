//! One quota for several processes, which take turns on a timeline that a store keeps.
//!
//! This is GCRA with reservations. An attempt occupies a stretch of the timeline, whose length the
//! [`spacing`] gives. A [`member`] leases the stretches for its next few attempts in the background, by the
//! script `lease.lua`, so no call talks to the store. The script leases only a short way ahead, so that an urgent call
//! finds room soon and little is lost with the store. Members beyond that get a ticket, and are served in its order.
//!
//! Each member could instead send at a share of the limit. But shares are rounded up to whole attempts,
//! and with many members those add up to far more than the limit.

#![cfg_attr(not(feature = "redis"), allow(dead_code))]

mod leases;
mod member;
pub(super) mod membership;
mod protocol;
#[cfg(feature = "redis")]
mod redis;
mod share;
mod spacing;
mod store;
pub(super) mod sync;

#[cfg(feature = "redis")]
pub use self::redis::FleetError;
pub(super) use self::share::Share;
pub use self::store::Fleet;
