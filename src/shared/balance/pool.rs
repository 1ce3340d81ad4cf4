//! The members of a set of endpoints, listed so that a choice looks at only a few of them.

use std::collections::HashMap;
use std::ops::Index;
use std::time::Duration;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::endpoint::Endpoint;
use super::load::{Age, RESOLUTION, is_second_better};
use super::member::Member;
use crate::shared::Key;
use crate::types::Tier;

/// A choice looks at about this many members of a list. A set that is no larger is looked at whole.
pub(crate) const SAMPLE: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Pool {
    members: Vec<Member>,
    /// The index of each key, in either tier.
    indices: HashMap<Key, [Option<usize>; 2], RandomState>,
    /// Those that are ready in each tier, and then those that are ejected in each.
    lists: [List; 4],
    /// Those that are ejected or have failed since their last success, and so may be due for a probe.
    failing: List,
    /// Each call asks several times, and the benchmark of endpoints shows the cost of a search.
    pub(crate) has_fallback: bool,
    /// Where the search for one that is due goes on.
    cursor: usize,
}

/// Some indices of members, in no order.
#[derive(Clone, Default)]
struct List {
    indices: Vec<usize>,
    /// For each member, its position in `indices`.
    positions: Vec<Option<usize>>,
}

impl Pool {
    pub(crate) fn new(members: Vec<Member>) -> Self {
        let mut pool = Self {
            members,
            ..Self::default()
        };
        for index in 0..pool.members.len() {
            let endpoint = &pool.members[index].endpoint;
            pool.has_fallback |= endpoint.tier == Tier::Fallback;
            pool.indices.entry(endpoint.key).or_default()[endpoint.tier as usize] = Some(index);
            pool.list(index);
        }
        pool
    }

    pub(crate) fn members(&self) -> &[Member] {
        &self.members
    }

    pub(crate) fn index(&self, key: Key, tier: Tier) -> Option<usize> {
        self.indices.get(&key)?[tier as usize]
    }

    pub(crate) fn contains(&self, key: Key) -> bool {
        self.indices.contains_key(&key)
    }

    /// `None` if it has left, even if the same origin has come back since.
    pub(crate) fn index_of(&self, endpoint: &Endpoint) -> Option<usize> {
        let index = self.index(endpoint.key, endpoint.tier)?;
        std::ptr::eq(&*self.members[index].endpoint, endpoint).then_some(index)
    }

    /// Changes a member, and moves it to the lists in which it then belongs.
    pub(crate) fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut Member) -> T) -> T {
        let member = &mut self.members[index];
        let before = lists_of(member);
        let value = change(member);
        if lists_of(member) != before {
            self.list(index);
        }
        value
    }

    pub(crate) fn update_all(&mut self, mut change: impl FnMut(&mut Member)) {
        (0..self.members.len()).for_each(|index| self.update(index, &mut change));
    }

    /// The lists of these `tiers`, from the most to the least preferred.
    pub(crate) fn lists(&self, tiers: [bool; 2]) -> impl Iterator<Item = &[usize]> {
        let lists = self.lists.iter().zip(tiers.into_iter().cycle());
        lists.filter_map(|(list, is_wanted)| is_wanted.then_some(&list.indices[..]))
    }

    /// Those that are not ejected.
    pub(crate) fn ready(&self) -> impl Iterator<Item = &Member> {
        self.of(self.lists[0].indices.iter().chain(&self.lists[1].indices))
    }

    /// The same in one `tier`.
    pub(crate) fn ready_in(&self, tier: Tier) -> impl Iterator<Item = &Member> {
        self.of(self.lists[tier as usize].indices.iter())
    }

    pub(crate) fn tier(&self, tier: Tier) -> impl Iterator<Item = &Member> {
        let tiers = [tier == Tier::Primary, tier == Tier::Fallback];
        self.of(self.lists(tiers).flatten())
    }

    pub(crate) fn failing(&self) -> impl ExactSizeIterator<Item = &Member> {
        self.failing
            .indices
            .iter()
            .map(|index| &self.members[*index])
    }

    /// A few of those that are failing, and other ones the next time. They include an ejected one of
    /// each tier that has any, so that a large tier does not keep the probes from a small one.
    pub(crate) fn next_failing(&mut self) -> SmallVec<[usize; SAMPLE]> {
        let all = &self.failing.indices;
        self.cursor = (self.cursor + SAMPLE).checked_rem(all.len()).unwrap_or(0);
        if all.is_empty() {
            return SmallVec::new();
        }
        let mut some: SmallVec<_> = from(all, self.cursor).take(SAMPLE).collect();
        for ejected in self.lists([true; 2]).skip(2).filter(|it| !it.is_empty()) {
            some.push(ejected[self.cursor / SAMPLE % ejected.len()]);
        }
        some.sort_unstable();
        some.dedup();
        some
    }

    /// Some of the others in the tier of a member, as a measure for it.
    pub(crate) fn peers(&self, index: usize) -> impl Iterator<Item = &Member> {
        let (before, after) = (&self.members[..index], &self.members[index + 1..]);
        let tier = self.members[index].endpoint.tier;
        let others = after.iter().chain(before);
        others
            .filter(move |it| it.endpoint.tier == tier)
            .take(2 * SAMPLE)
    }

    /// Whether the latency of a member would keep calls away from it.
    pub(crate) fn is_slow(&self, index: usize, now: Age) -> bool {
        let usual = median(self.peers(index)).map(|usual| usual.max(RESOLUTION).as_secs_f64());
        is_second_better([(self[index].seconds(now), 0), (usual, 0)])
    }

    fn list(&mut self, index: usize) {
        let (own, is_failing) = lists_of(&self.members[index]);
        for (number, list) in self.lists.iter_mut().enumerate() {
            list.set(index, number == own);
        }
        self.failing.set(index, is_failing);
    }

    fn of<'a>(
        &'a self,
        indices: impl Iterator<Item = &'a usize>,
    ) -> impl Iterator<Item = &'a Member> {
        indices.map(|index| &self.members[*index])
    }
}

impl Index<usize> for Pool {
    type Output = Member;

    fn index(&self, index: usize) -> &Member {
        &self.members[index]
    }
}

impl List {
    fn set(&mut self, index: usize, is_listed: bool) {
        if self.positions.len() <= index {
            self.positions.resize(index + 1, None);
        }
        match (self.positions[index], is_listed) {
            (None, true) => {
                self.positions[index] = Some(self.indices.len());
                self.indices.push(index);
            }
            (Some(position), false) => {
                self.indices.swap_remove(position);
                if let Some(&moved) = self.indices.get(position) {
                    self.positions[moved] = Some(position);
                }
                self.positions[index] = None;
            }
            _ => {}
        }
    }
}

/// Which of the four lists a `member` belongs in, and whether it is failing.
fn lists_of(member: &Member) -> (usize, bool) {
    let own = member.endpoint.tier as usize + 2 * usize::from(member.health.is_ejected());
    (own, member.health.has_any_failure())
}

/// The median of the last latencies of a few of these `members`.
pub(crate) fn median<'a>(members: impl Iterator<Item = &'a Member>) -> Option<Duration> {
    let known = members
        .take(2 * SAMPLE)
        .filter_map(|member| member.last_latency);
    let mut known: SmallVec<[_; 2 * SAMPLE]> = known.collect();
    known.sort_unstable();
    known.get(known.len().checked_sub(1)? / 2).copied()
}

/// Each of a `list`, of which the first two are random. `draw` is a uniform number from 0 up to 1.
pub(crate) fn shuffled(list: &[usize], draw: f64) -> impl Iterator<Item = usize> {
    let [first, second] = two_of(list.len(), draw);
    let first = list.get(first).copied();
    let rest = from(list, second).filter(move |index| Some(*index) != first);
    first.into_iter().chain(rest)
}

/// Two different positions among this many, if there are two. One draw has enough bits for both.
pub(crate) fn two_of(count: usize, draw: f64) -> [usize; 2] {
    let (scaled, last) = (draw * count as f64, count.saturating_sub(1));
    let first = (scaled as usize).min(last);
    [
        first,
        (first + 1 + (scaled.fract() * last as f64) as usize) % count.max(1),
    ]
}

fn from(list: &[usize], start: usize) -> impl Iterator<Item = usize> {
    list[start..].iter().chain(&list[..start]).copied()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::rt::Instant;
    use crate::shared::Ejection;
    use crate::testing::ms;
    use crate::types::Origin;

    fn member(number: u64) -> Member {
        let origin = Origin::parse(&format!("http://10.0.0.{number}")).unwrap();
        Member {
            last_latency: Some(ms(number)),
            ..Member::new(Endpoint::new(origin.into(), Tier::Primary, None))
        }
    }

    #[test]
    fn each_of_many_that_are_ejected_comes_up_for_a_probe() {
        let mut pool = Pool::new((0..30).map(member).collect());
        pool.update_all(|it| it.health.eject(&Ejection::new(), "", Instant::now()));
        let seen: HashSet<_> = (0..4).flat_map(|_| pool.next_failing()).collect();
        assert_eq!(seen.len(), 30);
    }

    #[test]
    fn the_median_ignores_one_that_is_slow() {
        assert_eq!(median([90, 1, 3, 2].map(member).iter()), Some(ms(2)));
        assert_eq!(median([].iter()), None);
    }
}
