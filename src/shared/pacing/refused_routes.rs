//! Tells a route that is refused from an account that is, so that the one does not hold the other's calls.

use crate::shared::Key;

/// A route is set apart after this many refusals, with none of another route and no success of its own.
const REFUSALS: u32 = 8;

/// The routes that have been refused at one gate.
#[derive(Default)]
pub(super) enum RefusedRoutes {
    #[default]
    None,
    One {
        route: Key,
        name: String,
        refusals: u32,
    },
    Several,
}

impl RefusedRoutes {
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
    pub(super) fn isolate(&mut self, other: impl FnOnce() -> Key) -> Option<(Key, String)> {
        let Self::One {
            route,
            name,
            refusals: REFUSALS..,
        } = self
        else {
            return None;
        };
        let isolated = (*route != other()).then(|| (*route, name.clone()))?;
        *self = Self::Several;
        Some(isolated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Refuses each capital's route, accepts each small letter's, and then asks for the route `z`.
    fn isolated(results: &str) -> Option<String> {
        let (mut routes, key) = (RefusedRoutes::None, |it: char| {
            Key::of(&it.to_ascii_lowercase())
        });
        for letter in results.chars() {
            match letter.is_uppercase() {
                true => routes.refused(key(letter), || letter.into()),
                false => routes.accepted(|| key(letter)),
            }
        }
        routes.isolate(|| key('z')).map(|(_, name)| name)
    }

    #[test]
    fn a_route_is_isolated_only_if_it_alone_is_always_refused() {
        assert_eq!(isolated("AAAAbAAAA"), Some("A".into()));
        assert_eq!(isolated("BAbAAAAAAAA"), Some("A".into()));
        for results in ["AAAAAAA", "AAAAaAAAA", "BAAAAAAAA", "ZZZZZZZZ"] {
            assert_eq!(isolated(results), None, "{results}");
        }
    }
}
