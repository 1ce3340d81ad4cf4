//! What the timed benchmarks share.

/// The median, which one disturbed round does not move.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures each contender once a round, each round starting with another. Gives one list of
/// results for each contender, so that drift hits all alike.
pub fn interleave(
    rounds: usize,
    contenders: usize,
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<Vec<f64>> {
    let mut results = vec![Vec::new(); contenders];
    for round in 0..rounds {
        for index in (0..contenders).map(|offset| (round + offset) % contenders) {
            results[index].push(measure(index));
        }
    }
    results
}
