//! Which calls count as one route.

use std::time::Duration;

use http::Method;

use crate::rt::Instant;
use crate::shared::Key;
use crate::shared::table::Table;

/// So many paths of one shape are remembered. With more, they differ in a name, such as a file's.
const PATHS_OF_A_SHAPE: usize = 32;
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

/// A route is a method and a path, in which all ids count as the same.
///
/// Names cannot be told from fixed segments by their looks. So this has the latest paths of each
/// *shape*, which is a method, a first segment and a number of segments. Once a shape has too many,
/// its new paths count as one route, each until it is called a second time.
#[derive(Default)]
pub(crate) struct RouteKeys(Table<(Vec<Key>, Instant)>);

impl RouteKeys {
    pub(crate) fn of(&self, origin: Key, method: &Method, path: &str, now: Instant) -> Key {
        let (mut exact, mut first, mut count) = (Key::of_target(method, b""), None, 0_usize);
        for segment in path.as_bytes().split(|byte| *byte == b'/').skip(1) {
            // No segment has a slash.
            exact = exact.and(if is_id(segment) { b"/" } else { segment });
            first = first.or(Some(exact));
            count += 1;
        }
        let start = first
            .filter(|_| count > 1)
            .unwrap_or_else(|| Key::of_target(method, b""));
        let shape = Key::of(&(origin, start, count));

        let is_idle = |(_, called): &mut (_, Instant)| now - *called >= FORGET_AFTER;
        let remember = |(paths, called): &mut (Vec<Key>, Instant)| {
            let known = paths.iter().position(|path| *path == exact);
            let is_overflow = known.is_none() && paths.len() == PATHS_OF_A_SHAPE;
            if let Some(index) = known.or(is_overflow.then_some(0)) {
                paths.remove(index);
            }
            paths.push(exact);
            *called = now;
            if is_overflow { shape } else { exact }
        };
        let route = (self.0).entry(shape, now, || (Vec::new(), now), is_idle, remember);
        route.unwrap_or(exact)
    }
}

/// Whether a path segment looks like `17`, a UUID or `cus_NffrFeUfNV2Hib`, rather than like `v2`,
/// `oauth2` or `shop.v1beta1.Orders`. In doubt it is not an id, since that keeps two routes apart.
fn is_id(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|it| it.is_ascii_digit()).count();
    let is_token = segment.len() >= 16 && !segment.contains(&b'.') && digits > 0;
    segment.first().is_some_and(u8::is_ascii_digit) || digits >= 4 || is_token
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(keys: &RouteKeys, path: &str) -> Key {
        keys.of(Key::default(), &Method::GET, path, Instant::now())
    }

    #[test]
    fn ids_share_a_route_and_fixed_segments_do_not() {
        let keys = &RouteKeys::default();
        for id in [
            "7",
            "f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
            "cus_NffrFeUfNV2Hib",
            "INV-2026",
        ] {
            assert_eq!(
                key(keys, &format!("/v1/orders/{id}/items")),
                key(keys, "/v1/orders/0/items")
            );
        }
        for fixed in [
            "v2",
            "oauth2",
            "search",
            "shop.v1beta1.Orders",
            "recommendations-list",
            "",
        ] {
            assert_ne!(key(keys, &format!("/{fixed}/list")), key(keys, "/0/list"));
        }
        assert_ne!(
            key(keys, "/"),
            keys.of(Key::default(), &Method::POST, "/", Instant::now())
        );
    }

    #[test]
    fn endless_names_share_a_route_and_one_that_recurs_has_its_own() {
        let keys = &RouteKeys::default();
        let named = |number| key(keys, &format!("/files/name{number}"));
        let index = key(keys, "/files/index");
        let routes: Vec<_> = (0..100).map(named).collect();
        assert!(routes[0] != routes[1] && routes[98] == routes[99]);
        assert_ne!(key(keys, "/users/alice"), routes[99]);
        assert_eq!(
            [(); 2].map(|()| key(keys, "/files/index")),
            [routes[99], index]
        );
    }
}
