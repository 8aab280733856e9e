//! Folds the repeated layers of a list of calls.

use std::cmp::Reverse;

/// `length` items from `start`, which occur `repeats` times in a row.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub start: usize,
    pub length: usize,
    pub repeats: usize,
}

/// Takes, at each place in turn, the repetition that covers the most.
pub fn runs(items: &[usize]) -> Vec<Run> {
    let (mut runs, mut start) = (Vec::<Run>::new(), 0);
    while let rest @ [_, ..] = &items[start..] {
        let run = |length| Run {
            start,
            length,
            repeats: rest.chunks(length).take_while(|it| *it == &rest[..length]).count(),
        };
        let repeated = (1..=rest.len() / 2).map(run).filter(|run| run.repeats > 1);
        let best = repeated.min_by_key(|run| Reverse(run.length * run.repeats));
        start += best.as_ref().map_or(1, |run| run.length * run.repeats);
        match (best, runs.last_mut()) {
            (Some(run), _) => runs.push(run),
            (None, Some(last)) if last.repeats == 1 => last.length += 1,
            (None, _) => runs.push(Run { start: start - 1, length: 1, repeats: 1 }),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_fold_into_their_shortest_period() {
        let found = runs(&[7, 8, 1, 2, 1, 2, 1, 2, 1, 2, 1, 9]).into_iter();
        let found: Vec<_> = found.map(|run| (run.start, run.length, run.repeats)).collect();
        assert_eq!(found, [(0, 2, 1), (2, 2, 4), (10, 2, 1)]);
    }
}
