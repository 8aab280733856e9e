//! Estimates the traffic from a `/metrics` page, which has only a histogram of sizes, and no phases.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ingot_ir::Phase;

use super::Traffic;
use crate::settings::MAX_STEP_TOKENS;

/// The first that a page has counts. Ingot's own has finer bins.
const HISTOGRAMS: [&str; 2] = ["ingot:step_tokens", "vllm:iteration_tokens_total"];
const GENERATED: &str = "vllm:generation_tokens_total";

/// Stands for the bound `+Inf`.
const UNBOUNDED: usize = usize::MAX;

struct Sample<'a> {
    labels: &'a str,
    value: f64,
}

pub fn is_page(text: &str) -> bool {
    text.lines().any(|line| ["# TYPE ", "vllm:", "ingot:"].iter().any(|start| line.trim().starts_with(start)))
}

pub fn parse(page: &str) -> Result<Traffic> {
    let name = HISTOGRAMS.into_iter().find(|name| page.contains(&format!("{name}_bucket")));
    let name = name.with_context(|| format!("the page has no histogram {}", HISTOGRAMS.join(" or ")))?;
    let sizes = spread(&cumulative_counts(page, name)?).with_context(|| format!("{name} is damaged"))?;

    // Steps that read prompts are the larger ones, and hold about the share of tokens that were not generated.
    let (generated, all) = (total(page, GENERATED)?, total(page, &format!("{name}_sum"))?);
    ensure!(sizes.is_empty() || all > 0.0, "the page has no {name}_sum; is it cut short?");
    let tokens: f64 = sizes.iter().map(|&(size, steps)| size as f64 * steps).sum();
    let mut undecoded = tokens * generated / all;
    let mut traffic = Traffic::default();
    for (size, steps) in sizes {
        let decodes = (undecoded / size as f64).clamp(0.0, steps);
        undecoded -= steps * size as f64;
        traffic.add(Phase::Decode, size, decodes);
        traffic.add(Phase::Mixed, size, steps - decodes);
    }
    Ok(traffic)
}

/// By upper bound, summed over every engine and model on the page.
fn cumulative_counts(page: &str, histogram: &str) -> Result<BTreeMap<usize, f64>> {
    let mut counts = BTreeMap::new();
    for Sample { labels, value } in samples(page, &format!("{histogram}_bucket"))? {
        let bound = labels.split([',', '{']).find_map(|label| label.trim().strip_prefix("le=\""));
        let bound = bound.and_then(|rest| rest.split('"').next()?.parse::<f64>().ok());
        let bound = bound.with_context(|| format!("{histogram}_bucket{labels} has no bound `le`"))?;
        *counts.entry(bound as usize).or_default() += value;
    }
    ensure!(counts.contains_key(&UNBOUNDED), "{histogram} has no bound +Inf; is the page cut short?");
    Ok(counts)
}

/// Shares each bin's steps evenly among its sizes. The last bin is taken to end at twice its start.
fn spread(cumulative: &BTreeMap<usize, f64>) -> Result<Vec<(usize, f64)>> {
    let (mut sizes, mut previous, mut below) = (Vec::new(), 0, 0.0);
    for (&bound, &count) in cumulative {
        ensure!(count >= below, "its counts fall from {below} to {count}");
        let last = if bound == UNBOUNDED { 2 * previous } else { bound }.clamp(1, MAX_STEP_TOKENS);
        let bin = last.min(previous + 1)..last + 1;
        let share = (count - below) / bin.len() as f64;
        sizes.extend(bin.filter(|_| share > 0.0).map(|size| (size, share)));
        (previous, below) = (last, count);
    }
    Ok(sizes)
}

fn total(page: &str, name: &str) -> Result<f64> {
    Ok(samples(page, name)?.iter().map(|sample| sample.value).sum())
}

fn samples<'a>(page: &'a str, name: &str) -> Result<Vec<Sample<'a>>> {
    let named = page.lines().zip(1..).filter_map(|(line, number)| {
        Some((line.trim().strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ', '\t']))?, number))
    });
    let sample = |(rest, number): (&'a str, usize)| {
        let (labels, rest) = rest.split_at(rest.rfind('}').map_or(0, |end| end + 1));
        let word = rest.split_whitespace().next().unwrap_or_default();
        let value = word.parse().ok().filter(|value| (0.0..=u64::MAX as f64).contains(value));
        Ok(Sample {
            labels,
            value: value.with_context(|| format!("line {number}: `{word}` is not a count"))?,
        })
    };
    named.map(sample).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn engines_are_summed_and_the_smallest_steps_are_the_decodes() {
        let engine = |engine: usize| {
            let bin = |(bound, count)| {
                format!("vllm:iteration_tokens_total_bucket{{engine=\"{engine}\",le=\"{bound}\"}} {count}\n")
            };
            [("1.0", "10.0"), ("8.0", "10.0"), ("10.0", "14.0"), ("+Inf", "1.4e+01")].map(bin).concat()
        };
        let totals =
            "vllm:iteration_tokens_total_sum 96.0\nvllm:generation_tokens_total{a=\"}\"} 20 1700000000\n";
        let expected = [((Phase::Decode, 1), 20.0), ((Phase::Mixed, 9), 4.0), ((Phase::Mixed, 10), 4.0)];
        assert_eq!(parse(&(engine(0) + &engine(1) + totals)).unwrap(), Traffic(expected.into()));
    }
}
