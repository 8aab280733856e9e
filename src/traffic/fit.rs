//! Picks the buckets in which some traffic is expected to take the least time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use anyhow::{Context, Result, ensure};
use ingot_codegen::BEST;
use ingot_ir::{Bucket, Phase};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::Traffic;
use super::partition::{Choice, cheapest_by_count};
use crate::estimate::{Estimator, typical_step};
use crate::timing::timed;
use crate::{Compilation, settings};

/// The share of later steps that is taken to be spread over the usual sizes. It keeps a sample from the busiest
/// hour from giving up every small bucket for next to nothing.
const UNSEEN_SHARE: f64 = 0.01;

/// What a padded row is taken to cost. It only decides between buckets that are equally fast.
const PADDING_NS: f64 = 1e-3;

/// What fitting the buckets is expected to change.
#[derive(Clone, Debug)]
pub struct Fit {
    pub steps: f64,
    pub before: Forecast,
    pub after: Forecast,
}

/// How the traffic would fare in a set of buckets.
#[derive(Clone, Debug)]
pub struct Forecast {
    pub buckets: Vec<Bucket>,
    /// The share of the buckets' rows that hold no token.
    pub padding: f64,
    /// The cost model's mean time for a step.
    pub step_ns: f64,
}

/// The steps whose smallest bucket is one candidate.
#[derive(Clone, Default)]
struct Group {
    steps: f64,
    tokens: f64,
    /// Steps that the choice allows for, although the traffic does not have them.
    unseen: f64,
    /// The time of its mean step in each candidate that can run it.
    ns: BTreeMap<Bucket, f64>,
}

/// By candidate.
struct Groups(BTreeMap<Bucket, Group>);

impl Compilation {
    /// Replaces the buckets with at most `max_buckets`, by default as many as there are. The limits on a step's
    /// tokens and sequences stay, and each keeps its bucket.
    pub fn fit_buckets(&mut self, traffic: &Traffic, max_buckets: Option<usize>) -> Result<Fit> {
        let options = settings::pass_options(&self.settings)?;
        ensure!(
            options.target.sm.is_some(),
            "padding costs nothing on the CPU, so there is nothing to fit; give a GPU's --target"
        );
        let most = max_buckets.unwrap_or(options.buckets.len());
        ensure!(most >= 2, "--max-buckets is {most}, but decode and mixed steps need one each");

        let groups = timed("priced the buckets", || self.priced_groups(traffic, &options.buckets))?;
        let buckets = groups.cheapest(most).context("no buckets can run this traffic")?;
        [self.settings.cudagraph_capture_sizes, self.settings.mixed_sizes] =
            Phase::ALL.map(|phase| sizes(&buckets, phase).collect());
        Ok(Fit {
            steps: traffic.steps(),
            before: groups.forecast(options.buckets),
            after: groups.forecast(buckets),
        })
    }

    fn priced_groups(&self, traffic: &Traffic, current: &[Bucket]) -> Result<Groups> {
        let target = self.target()?;
        let (most_tokens, sequences) = (self.settings.max_num_batched_tokens, self.settings.max_num_seqs);
        let bucket = |phase, tokens: usize| match phase {
            Phase::Decode => Bucket::decode(tokens.min(sequences)),
            Phase::Mixed => Bucket::mixed(tokens.min(most_tokens), sequences),
        };
        let usual = ingot_passes::default_buckets(&target, most_tokens, sequences);
        let snug = traffic.0.keys().map(|&(phase, tokens)| bucket(phase, rounded_up(tokens)));
        let candidates: BTreeSet<Bucket> = snug.chain([current, &usual].concat()).collect();
        let unseen = UNSEEN_SHARE * traffic.steps() / usual.len() as f64;
        let group = |candidate| Group {
            unseen: if usual.contains(candidate) { unseen } else { 0.0 },
            ..Group::default()
        };
        let mut groups: BTreeMap<_, _> = candidates.iter().map(|it| (*it, group(it))).collect();
        for (&(phase, tokens), &steps) in &traffic.0 {
            // Under these limits a larger step would run as several full ones.
            let fitting = bucket(phase, tokens);
            let smallest = groups.range_mut(fitting..).next().context("no bucket holds a step")?.1;
            smallest.steps += steps * tokens as f64 / fitting.tokens as f64;
            smallest.tokens += steps * tokens as f64;
        }

        let plan = self.plan(Some(candidates.into_iter().collect()), &|_, _| {})?;
        let estimators = plan.schedules.par_iter().map(|it| Estimator::new(&plan, it, &target, BEST));
        let estimators: Vec<Estimator> = estimators.collect::<Result<_>>()?;
        groups.par_iter_mut().try_for_each(|(&smallest, group)| {
            let mean = (group.tokens + group.unseen * smallest.tokens as f64) / (group.steps + group.unseen);
            let step = typical_step(smallest, (mean.round() as usize).clamp(1, smallest.tokens))?;
            let able = estimators.iter().filter(|estimator| estimator.bucket.covers(smallest));
            group.ns = able.map(|estimator| (estimator.bucket, estimator.step_ns(&step))).collect();
            // Different main loops' estimates are too rough to show that padding gains anything.
            let snug_ns = group.ns[&smallest];
            group.ns.values_mut().for_each(|ns| *ns = ns.max(snug_ns));
            anyhow::Ok(())
        })?;
        Ok(Groups(groups))
    }
}

impl Groups {
    fn cheapest(&self, most: usize) -> Option<Vec<Bucket>> {
        let candidates =
            Phase::ALL.map(|phase| self.0.keys().copied().filter(|it| it.phase == phase).collect_vec());
        let [decode, mixed] = candidates.each_ref().map(|candidates| {
            let costs = |(index, &bucket): (usize, &Bucket)| {
                let held = candidates[..=index].iter().map(|smallest| &self.0[smallest]);
                held.map(|group| group.cost(bucket)).collect()
            };
            cheapest_by_count(&candidates.iter().enumerate().map(costs).collect_vec())
        });
        let cost = |pair: &[&Choice; 2]| pair[0].cost + pair[1].cost;
        let best = iproduct!(&decode, &mixed)
            .map(<[&Choice; 2]>::from)
            .filter(|[decode, mixed]| decode.chosen.len() + mixed.chosen.len() <= most)
            .min_by(|a, b| cost(a).total_cmp(&cost(b)))?;
        let chosen = best.iter().zip(&candidates);
        Some(chosen.flat_map(|(choice, among)| choice.chosen.iter().map(|&index| among[index])).collect())
    }

    fn forecast(&self, buckets: Vec<Bucket>) -> Forecast {
        let sum = |measure: &dyn Fn(&Group, Bucket) -> f64| -> f64 {
            let bucket_of = |smallest| buckets.iter().copied().filter(|it| it.covers(smallest)).min();
            self.0.iter().filter_map(|(&smallest, group)| Some(measure(group, bucket_of(smallest)?))).sum()
        };
        let padding = (1.0 - sum(&|group, _| group.tokens) / sum(&Group::rows)).max(0.0);
        let step_ns = sum(&Group::total_ns) / sum(&|group, _| group.steps);
        Forecast { buckets, padding, step_ns }
    }
}

impl Group {
    fn cost(&self, bucket: Bucket) -> f64 {
        (self.steps + self.unseen) * (self.ns[&bucket] + PADDING_NS * bucket.tokens as f64)
    }

    fn total_ns(&self, bucket: Bucket) -> f64 {
        self.steps * self.ns[&bucket]
    }

    fn rows(&self, bucket: Bucket) -> f64 {
        self.steps * bucket.tokens as f64
    }
}

/// Tiles tell no closer sizes apart, and a little room keeps a slightly busier day in the same bucket.
fn rounded_up(tokens: usize) -> usize {
    let octave = tokens.next_power_of_two();
    tokens.next_multiple_of((octave / 16).max(8)).min(octave)
}

fn sizes(buckets: &[Bucket], phase: Phase) -> impl Iterator<Item = usize> {
    buckets.iter().filter(move |bucket| bucket.phase == phase).map(|bucket| bucket.tokens)
}

impl Display for Fit {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { steps, before, after } = self;
        let change = 100.0 * (after.step_ns / before.step_ns - 1.0);
        write!(f, "before: {before}after:  {after}")?;
        writeln!(f, "By the cost model, the time of these {steps:.0} steps changes by {change:+.1}%.")
    }
}

impl Display for Forecast {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (count, padding, ms) = (self.buckets.len(), 100.0 * self.padding, self.step_ns / 1e6);
        writeln!(f, "{count} buckets, {padding:.1}% padding, {ms:.3} ms a step")?;
        Phase::ALL
            .iter()
            .try_for_each(|&phase| writeln!(f, "  {phase:6} {}", sizes(&self.buckets, phase).join(" ")))
    }
}
