//! Chooses among ordered buckets by dynamic programming.

/// Some of the candidates, by index, and what the traffic costs in them.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub chosen: Vec<usize>,
    pub cost: f64,
}

/// The cheapest choice of one candidate, of two, and so on up to all of them. Each includes the last.
///
/// `costs[bucket][size]` is what the steps that just fit candidate `size` cost in a `bucket` at least as large.
pub fn cheapest_by_count(costs: &[Vec<f64>]) -> Vec<Choice> {
    let extended = |smaller: &Choice, bucket: usize| {
        let first = smaller.chosen.last().map_or(0, |last| last + 1);
        let cost = smaller.cost + costs[bucket][first..=bucket].iter().sum::<f64>();
        Choice { chosen: [&smaller.chosen[..], &[bucket]].concat(), cost }
    };
    // For each largest bucket, the cheapest choice with as many buckets as there have been rounds.
    let mut ending_at = vec![Choice::default()];
    let round = |_| {
        let cheapest = |bucket: usize| {
            let smaller = ending_at.iter().filter(|choice| choice.chosen.last() < Some(&bucket));
            smaller.map(|choice| extended(choice, bucket)).min_by(|a, b| a.cost.total_cmp(&b.cost))
        };
        ending_at = (0..costs.len()).filter_map(cheapest).collect();
        ending_at.last().cloned()
    };
    (0..costs.len()).filter_map(round).collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn no_subset_is_cheaper() {
        const CANDIDATES: usize = 8;
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let row = |bucket| (0..=bucket).map(|_| f64::from(rng.u8(..))).collect_vec();
            let costs = (0..CANDIDATES).map(row).collect_vec();
            let cost = |chosen: &[usize]| -> f64 {
                let bucket =
                    |size| *chosen.iter().find(|&&bucket| bucket >= size).unwrap_or(&(CANDIDATES - 1));
                (0..CANDIDATES).map(|size| costs[bucket(size)][size]).sum()
            };
            let choices = cheapest_by_count(&costs);
            assert_eq!(choices.len(), CANDIDATES);
            for (others, choice) in choices.iter().enumerate() {
                let least = (0..CANDIDATES - 1).combinations(others).map(|it| cost(&it)).reduce(f64::min);
                assert_eq!((choice.chosen.len(), cost(&choice.chosen)), (others + 1, choice.cost));
                assert_eq!(Some(choice.cost), least);
            }
        }
    }
}
