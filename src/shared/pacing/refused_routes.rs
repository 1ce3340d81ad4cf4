//! Tells a route that is refused from an account that is, so that the one does not hold the other's calls.

use std::cmp::Reverse;

use crate::shared::Key;

/// A route is set apart after this many refusals with no success of its own.
const REFUSALS: u32 = 8;
/// So many routes are watched. A further one displaces the one that was refused least.
const MAX_ROUTES: usize = 16;

/// The routes that have been refused at one gate.
#[derive(Default)]
pub(super) struct RefusedRoutes {
    /// Those that have had no success since.
    routes: Vec<RefusedRoute>,
    since_success: Refused,
}

struct RefusedRoute {
    key: Key,
    name: String,
    refusals: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Refused {
    #[default]
    None,
    One(Key),
    /// The limit may be the whole account's, so these refusals count for no route.
    Several,
}

impl RefusedRoutes {
    pub(super) fn refused(&mut self, key: Key, name: impl FnOnce() -> String) {
        if ![Refused::None, Refused::One(key)].contains(&self.since_success) {
            self.since_success = Refused::Several;
            return;
        }
        self.since_success = Refused::One(key);
        if let Some(route) = self.routes.iter_mut().find(|it| it.key == key) {
            route.refusals = route.refusals.saturating_add(1);
            return;
        }
        self.routes.sort_by_key(|it| Reverse(it.refusals));
        self.routes.truncate(MAX_ROUTES - 1);
        self.routes.push(RefusedRoute {
            key,
            name: name(),
            refusals: 1,
        });
    }

    /// Whether this route has been refused, and has had no success since.
    pub(super) fn contains(&self, key: Key) -> bool {
        self.routes.iter().any(|it| it.key == key)
    }

    pub(super) fn accepted(&mut self, key: impl FnOnce() -> Key) {
        self.since_success = Refused::None;
        if !self.routes.is_empty() {
            let key = key();
            self.routes.retain(|it| it.key != key);
        }
    }

    /// The key and the name of a route that is to be set apart from this `other` one, if there is any.
    pub(super) fn isolate(&mut self, mut other: impl FnMut() -> Key) -> Option<(Key, String)> {
        if self.since_success == Refused::Several {
            return None;
        }
        let is_apart = |it: &RefusedRoute| it.refusals >= REFUSALS && it.key != other();
        let index = self.routes.iter().position(is_apart)?;
        self.since_success = Refused::Several;
        let route = self.routes.remove(index);
        Some((route.key, route.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Refuses each capital's route, accepts each small letter's, and then asks for the route `z`.
    fn isolated(results: &str) -> Option<String> {
        let (mut routes, key) = (RefusedRoutes::default(), |it: char| {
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
    fn a_route_is_isolated_only_if_it_is_always_refused_while_others_are_not() {
        assert_eq!(isolated("AAAAbAAAA"), Some("A".into()));
        assert_eq!(isolated("BAbAAAAAAAA"), Some("A".into()));
        assert_eq!(isolated(&"AcBb".repeat(8)), Some("A".into()));
        assert_eq!(isolated(&"AB".repeat(8)), None);
        for results in ["AAAAAAA", "AAAAaAAAA", "BAAAAAAAA", "ZZZZZZZZ"] {
            assert_eq!(isolated(results), None, "{results}");
        }
    }
}
