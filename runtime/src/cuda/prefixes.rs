//! Finds the tokens that would gain from attending together to a prefix that they share, and then alone to the rest.

use std::cmp::Reverse;

use ingot_ir::launch::AttentionWork;
use ingot_ir::plan::PAGE_TOKENS;
use itertools::Itertools;

use crate::step::{Chunk, Step};

/// A prefill block takes as long over a page as this many decode blocks do, less one.
const FEWEST_MEMBERS: usize = 4;

/// The extra pass takes a prefill block as long as this many keys do.
const PASS_KEYS: usize = 2048;

/// A prefill kernel's tiles divide this.
pub const GRANULE: usize = 2 * PAGE_TOKENS;

#[derive(Debug, PartialEq)]
pub struct SharedPrefix {
    /// A multiple of [`GRANULE`], which leaves every member its newest token.
    pub tokens: usize,
    /// Indices of the step's chunks, all of whose tokens share it.
    pub members: Vec<usize>,
}

pub fn shared_prefixes(step: &Step, work: AttentionWork) -> Vec<SharedPrefix> {
    let Some(pass_reads) = work.least_shared_tokens else { return Vec::new() };
    among_decodes(step, pass_reads).into_iter().chain(within_chunks(&step.chunks, work, pass_reads)).collect()
}

/// A chunk's tokens share its past. That can be cut into parts, which pays if its few blocks would outlast the others.
fn within_chunks(chunks: &[Chunk], work: AttentionWork, pass_reads: usize) -> Vec<SharedPrefix> {
    let prefills = chunks.iter().enumerate().filter(|(_, chunk)| chunk.rows.len() > 1);
    let keys = |chunk: &Chunk| {
        chunk.rows.len().div_ceil(work.prefill_tokens) * (chunk.position + chunk.rows.len() / 2)
    };
    let even_share = prefills.clone().map(|(_, chunk)| keys(chunk)).sum::<usize>() / work.prefill_items;
    let (mut prefixes, mut room) = (Vec::new(), work.most_split_tokens());
    for (index, chunk) in prefills.sorted_by_key(|(_, chunk)| Reverse(chunk.position)) {
        // Each token then reads the keys after the prefix for itself.
        let tokens = chunk.rows.len();
        let own_reads = tokens * (chunk.position % GRANULE + tokens / 2);
        let cost = PASS_KEYS + PASS_KEYS * own_reads / pass_reads.max(1);
        if chunk.position >= even_share + cost && tokens <= room {
            room -= tokens;
            prefixes.push(SharedPrefix { tokens: chunk.position / GRANULE * GRANULE, members: vec![index] });
        }
    }
    prefixes
}

/// Empty unless the reads that they save, together, pay for the extra pass.
fn among_decodes(step: &Step, pass_reads: usize) -> Vec<SharedPrefix> {
    let full_pages = |chunk: &Chunk| &step.pages[chunk.pages.start..][..chunk.position / PAGE_TOKENS];
    let decodes = step
        .chunks
        .iter()
        .enumerate()
        .filter(|(_, chunk)| chunk.rows.len() == 1 && chunk.position >= GRANULE);
    let tables = decodes.map(|(index, chunk)| (full_pages(chunk), index)).sorted().collect_vec();

    let families =
        tables.chunk_by(|(a, _), (b, _)| a[0] == b[0]).filter(|family| family.len() >= FEWEST_MEMBERS);
    let prefixes = families.filter_map(best_prefix).collect_vec();
    let saved: usize = prefixes.iter().map(|prefix| (prefix.members.len() - 1) * prefix.tokens).sum();
    if saved >= pass_reads { prefixes } else { Vec::new() }
}

/// Of sorted page tables that start alike, the prefix that saves the most. The middle one has any prefix
/// that most of them have.
fn best_prefix(family: &[(&[u32], usize)]) -> Option<SharedPrefix> {
    let (middle, _) = family[family.len() / 2];
    let shared = |pages: &[u32]| {
        pages.iter().zip(middle).take_while(|(a, b)| a == b).count() * PAGE_TOKENS / GRANULE * GRANULE
    };
    let longest_first = family
        .iter()
        .map(|&(pages, index)| (shared(pages), index))
        .sorted_by_key(|&(tokens, index)| (Reverse(tokens), index))
        .collect_vec();
    let count =
        (FEWEST_MEMBERS..=family.len()).max_by_key(|&count| (count - 1) * longest_first[count - 1].0)?;
    let (tokens, members) =
        (longest_first[count - 1].0, longest_first[..count].iter().map(|&(_, index)| index).collect());
    (tokens > 0).then_some(SharedPrefix { tokens, members })
}
