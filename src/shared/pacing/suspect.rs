//! Tells a route that is refused from an account that is, so that the one does not hold the other's calls.

use crate::shared::Key;

/// A route is set apart after this many refusals, with none of another route and no success of its own.
const REFUSALS: u32 = 8;

/// The routes that have been refused at one gate.
#[derive(Default)]
pub(super) enum Suspect {
    #[default]
    None,
    One {
        route: Key,
        name: String,
        refusals: u32,
    },
    Several,
}

impl Suspect {
    pub(super) fn refused(&mut self, key: Key, name: impl FnOnce() -> String) {
        match self {
            Self::None => {
                *self = Self::One {
                    route: key,
                    name: name(),
                    refusals: 1,
                }
            }
            Self::One {
                route, refusals, ..
            } if *route == key => *refusals = refusals.saturating_add(1),
            _ => *self = Self::Several,
        }
    }

    pub(super) fn accepted(&mut self, key: impl FnOnce() -> Key) {
        match self {
            Self::One { route, .. } if *route != key() => {}
            _ => *self = Self::None,
        }
    }

    /// The key and the name of the route that is to be set apart from this `other` one, if there is any.
    pub(super) fn convict(&mut self, other: impl FnOnce() -> Key) -> Option<(Key, String)> {
        let Self::One {
            route,
            name,
            refusals: REFUSALS..,
        } = self
        else {
            return None;
        };
        let convicted = (*route != other()).then(|| (*route, name.clone()))?;
        *self = Self::Several;
        Some(convicted)
    }
}
