//! The queries of one span that share a cached head, against one block of keys at a time.

use std::ops::Range;

use ingot_ir::plan::PAGE_TOKENS;

use super::softmax::{self, TRAILER};
use super::{Attention, Cache, Span};
use crate::panel::Product;
use crate::{Scratch, Strided, math, vectorised};

/// Keys that share one softmax. Blocks lie at absolute positions and merge in order, so neither chunking nor
/// the number of threads changes a bit.
const BLOCK_KEYS: usize = 4 * PAGE_TOKENS;

/// Not a power of two, which would put every row in the same few sets of the processor's cache.
const SCORES_STRIDE: usize = BLOCK_KEYS + 16;

#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub attention: &'a Attention<'a>,
    pub span: &'a Span,
    pub head: usize,
}

/// Each has a row for each query.
pub struct Workspace<'a> {
    queries: &'a mut [f32],
    scores: &'a mut [f32],
    /// Softmaxes over the last block, and over all so far.
    pub latest: &'a mut [f32],
    pub merged: &'a mut [f32],
}

impl Group<'_> {
    pub fn blocks(self) -> Range<usize> {
        let keys = self.keys();
        keys.start / BLOCK_KEYS..keys.end.div_ceil(BLOCK_KEYS)
    }

    /// The floats in one query's softmax.
    pub fn softmax_len(self) -> usize {
        self.attention.values.padded_head + TRAILER
    }

    /// Each query's row of the step, and its columns there.
    pub fn places(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (sharing, size) = (self.sharing(), self.attention.keys.layout.head_size);
        let heads = self.head * sharing..(self.head + 1) * sharing;
        self.span
            .rows
            .clone()
            .flat_map(move |row| heads.clone().map(move |head| (row, head * size..(head + 1) * size)))
    }

    /// Gathers and scales the queries.
    pub fn prepare(self, scratch: &mut Scratch) -> Workspace<'_> {
        let (attention, count, softmax) = (self.attention, self.count(), self.softmax_len());
        let size = attention.keys.layout.head_size;
        let floats = scratch.sums.take(count * (SCORES_STRIDE + 2 * softmax + size));
        let (scores, floats) = floats.split_at_mut(count * SCORES_STRIDE);
        let (latest, floats) = floats.split_at_mut(count * softmax);
        let (merged, queries) = floats.split_at_mut(count * softmax);
        for (scaled, (row, cols)) in queries.chunks_exact_mut(size).zip(self.places()) {
            let query = attention.queries.get(row - attention.first_row, cols);
            scaled.iter_mut().zip(query).for_each(|(scaled, x)| *scaled = x * attention.scale);
        }
        Workspace { queries, scores, latest, merged }
    }

    /// Leaves the block's softmaxes in `work.latest`.
    pub fn attend(self, block: usize, work: &mut Workspace) {
        let all = self.keys();
        let seen = all.start.max(block * BLOCK_KEYS)..all.end.min((block + 1) * BLOCK_KEYS);
        self.score(&seen, work);
        self.weigh(&seen, work);
        self.blend(&seen, work);
    }

    fn score(self, seen: &Range<usize>, work: &mut Workspace) {
        let Attention { keys, values, .. } = *self.attention;
        for tokens in pages(seen) {
            let page = self.page(keys, tokens.start);
            let next = if tokens.end < seen.end {
                self.page(keys, tokens.end)
            } else {
                self.page(values, seen.start)
            };
            keys.multiply(Product {
                x: Strided { floats: work.queries, stride: keys.layout.head_size },
                rows: self.count(),
                blocks: keys.layout.head_size,
                panels: &page[..tokens.len().div_ceil(keys.lanes) * keys.panel_bytes()],
                panel_bytes: keys.panel_bytes(),
                lookahead: Some(distance(page, next)),
                sums: &mut work.scores[tokens.start - seen.start..],
                sums_stride: SCORES_STRIDE,
                accumulates: false,
            });
        }
    }

    /// Hides the keys that each query may not see, and turns the other scores into weights.
    fn weigh(self, seen: &Range<usize>, work: &mut Workspace) {
        let rows =
            work.scores.chunks_exact_mut(SCORES_STRIDE).zip(work.latest.chunks_exact_mut(self.softmax_len()));
        let column = |position: usize| position.clamp(seen.start, seen.end) - seen.start;
        let sharing = self.sharing();
        vectorised!(|fma| {
            for (query, (scores, row)) in rows.enumerate() {
                let end = self.span.position + query / sharing + 1;
                // Whole runs, so that where the span ends does not change the order of a sum.
                let scores = &mut scores[..seen.len().next_multiple_of(math::LANES)];
                scores[..column(end.saturating_sub(self.attention.window))].fill(f32::NEG_INFINITY);
                scores[column(end)..].fill(f32::NEG_INFINITY);
                softmax::weigh(fma, scores, row);
            }
        })
    }

    /// Sums the values by those weights.
    fn blend(self, seen: &Range<usize>, work: &mut Workspace) {
        let Attention { keys, values, .. } = *self.attention;
        for tokens in pages(seen) {
            let page = self.page(values, tokens.start);
            let next = if tokens.end < seen.end { values } else { keys };
            values.multiply(Product {
                x: Strided { floats: &work.scores[tokens.start - seen.start..], stride: SCORES_STRIDE },
                rows: self.count(),
                blocks: tokens.len(),
                panels: page,
                panel_bytes: values.panel_bytes(),
                lookahead: (tokens.end < self.keys().end)
                    .then(|| distance(page, self.page(next, tokens.end))),
                sums: work.latest,
                sums_stride: self.softmax_len(),
                accumulates: tokens.start > seen.start,
            });
        }
    }

    /// The positions that any of the queries sees, from the start of a page.
    fn keys(self) -> Range<usize> {
        let first = (self.span.position + 1).saturating_sub(self.attention.window);
        first - first % PAGE_TOKENS..self.span.position + self.span.rows.len()
    }

    /// This head's panels in the page that holds a position.
    fn page(self, cache: &Cache, position: usize) -> &[u8] {
        let page = self.attention.page_table[self.span.first_page + position / PAGE_TOKENS];
        cache.panels(page as usize, self.head)
    }

    fn sharing(self) -> usize {
        self.attention.query_heads / self.attention.keys.layout.heads
    }

    fn count(self) -> usize {
        self.span.rows.len() * self.sharing()
    }
}

/// The positions in each page. The rest of the last page may hold anything.
fn pages(seen: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    seen.clone().step_by(PAGE_TOKENS).map(|start| start..seen.end.min(start + PAGE_TOKENS))
}

fn distance(from: &[u8], to: &[u8]) -> isize {
    to.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) as isize
}
