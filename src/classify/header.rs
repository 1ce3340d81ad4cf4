//! Finding a header that most messages lack.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Up to this many names, comparing each is quicker than hashing the one that is wanted.
const FEW: usize = 16;

/// False if `headers` surely has no such `name`.
#[inline]
pub(crate) fn may_have(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.keys_len() > FEW || headers.keys().any(|other| other == name)
}

/// The value of each line of a header.
#[inline]
pub(super) fn lines<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a HeaderValue> + use<'a> {
    let lines = may_have(headers, name).then(|| headers.get_all(name));
    lines.into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_found_among_few_and_among_many() {
        let name = |number| HeaderName::try_from(format!("x-{number}")).unwrap();
        for count in [1, FEW, FEW + 1] {
            let mut headers: HeaderMap =
                (0..count).map(|number| (name(number), 1.into())).collect();
            headers.append(name(count - 1), 2.into());
            assert!(lines(&headers, &name(count - 1)).eq(["1", "2"]));
            assert_eq!(lines(&headers, &name(count)).count(), 0);
        }
    }
}
