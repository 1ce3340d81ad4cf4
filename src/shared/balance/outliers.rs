//! Outlier detection, as in Envoy: a run of failures, or far more of them than the other endpoints have.

use super::member::Member;
use super::pool::Pool;
use crate::shared::health::routes::Routes;
use crate::shared::{Ejection, Feedback, Key, Verdict};

/// The other endpoints need this many results together to be a measure for an outlier.
const OUTLIER_PEER_RESULTS: u32 = 20;
/// Where even the best of the others fails this often, a run of failures is chance.
const COMMON_FAILURE_RATE: f64 = 0.25;

/// Why the member at `index`, which has just failed this `route` with this `result`, is to be ejected, if it is.
pub(crate) fn reason_to_eject(
    config: &Ejection,
    pool: &Pool,
    index: usize,
    route: Key,
    routes: &Routes,
    result: &Feedback,
) -> Option<&'static str> {
    let (own, health) = (&pool[index], &pool[index].health);
    let (recent, now) = (health.recent, result.ended);
    let peers = || pool.peers(index).map(|it| it.health.recent);

    let best = peers().map(|peer| peer.rate()).min_by(f64::total_cmp);
    let is_common = recent.rate() < 1.0 && best > Some(COMMON_FAILURE_RATE);
    let is_early = !result.is_late() && own.has_more_to_show_than(health.failures(route));
    let is_chance = health.last != Verdict::Down && (is_common || is_early);
    let has_run = health.failures(route) >= config.failures && !is_chance;

    let count: u32 = peers().map(|peer| peer.count).sum();
    let usual = f64::from(peers().map(|peer| peer.failures()).sum::<u32>()) / f64::from(count);
    let is_outlier = recent.failures() >= config.outlier_failures
        && count >= OUTLIER_PEER_RESULTS
        && recent.rate() > usual * config.outlier_factor + config.outlier_margin;

    // The last endpoint that answers is kept for the routes that work. A fallback would get their calls only if no primary one is left.
    let others = || {
        pool.ready()
            .filter(|it| it.endpoint.key != own.endpoint.key)
    };
    let next_tier = others().next().map(|it| it.endpoint.tier);
    let is_silent = |it: &Member| it.is_silent(routes.patience(route), now);
    let is_usable = |it: &Member| Some(it.endpoint.tier) == next_tier && !is_silent(it);
    let is_needed = || {
        (routes.any_works(now) && !others().any(is_usable))
            || is_best_hope(own, is_silent(own), pool, config)
    };
    let reason = match has_run {
        true => health.last.reason(),
        false => "it fails far more often than the others",
    };
    (!health.is_ejected() && (has_run || is_outlier) && !is_needed()).then_some(reason)
}

/// Whether a `member` that has failed may still serve some calls, while all other ready ones of its tier
/// turn every call down. The attempts that it is running give that hope too, unless it `is_silent`.
pub(crate) fn is_best_hope(
    member: &Member,
    is_silent: bool,
    pool: &Pool,
    config: &Ejection,
) -> bool {
    let mut others = pool
        .ready()
        .filter(|it| {
            it.endpoint.tier == member.endpoint.tier && it.endpoint.key != member.endpoint.key
        })
        .peekable();
    let recent = member.health.recent;
    let is_at_work = !is_silent && member.has_more_to_show_than(recent.failures());
    let answers = (recent.rate() < 1.0 || is_at_work)
        && member.health.last != Verdict::Down
        && !member.refuses_all(config);
    answers && others.peek().is_some() && others.all(|it| it.refuses_all(config))
}
