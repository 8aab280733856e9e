//! Causal attention over a paged cache.
//!
//! A task takes one cached head and a few consecutive tokens. It widens each page once, and folds it into a
//! running softmax for every query that shares the head.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ingot_ir::plan::{CacheLayout, PAGE_TOKENS};
use pulp::{Arch, Simd, WithSimd};

use crate::{Buffer, Threads, convert, math};

/// The most tokens that one [`Span`] should have, so that its queries stay in the first-level cache.
pub const SPAN_TOKENS: usize = 16;

/// Consecutive tokens of one sequence, whose keys and values are already cached.
#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first token.
    pub position: usize,
    /// Where the sequence's pages start in the page table.
    pub first_page: usize,
}

pub struct Attention<'a> {
    pub layout: CacheLayout,
    pub keys: &'a Buffer,
    pub values: &'a Buffer,
    pub page_table: &'a [u32],
    pub scale: f32,
    /// How many keys a token sees, its own included.
    pub window: usize,
    pub query_heads: usize,
}

/// Where `tokens` of one page and head lie in a cache, in bytes.
pub fn cached_bytes(layout: CacheLayout, page: usize, head: usize, tokens: Range<usize>) -> Range<usize> {
    let first = (page * layout.heads + head) * PAGE_TOKENS;
    let token_bytes = layout.head_size * layout.dtype.bytes();
    (first + tokens.start) * token_bytes..(first + tokens.end) * token_bytes
}

impl Attention<'_> {
    /// `queries` and `out` have a row of f32 for each token of `spans`, which must follow one another.
    pub fn run(&self, spans: &[Span], queries: &[f32], out: &mut Buffer, threads: &mut Threads) {
        assert!(spans.is_sorted_by(|a, b| a.rows.end == b.rows.start), "spans must follow one another");
        let CacheLayout { heads, head_size, .. } = self.layout;
        let sharing = self.query_heads / heads;
        // Whole vectors of any width. The padding holds zeros.
        let stride = head_size.next_multiple_of(16);
        threads.run(spans.len() * heads, &|task, scratch| {
            // Later tokens see more keys, so they start first.
            let (span, head) = (&spans[spans.len() - 1 - task / heads], task % heads);
            let count = span.rows.len() * sharing;
            let columns = |query: usize| {
                let row = span.rows.start - spans[0].rows.start + query / sharing;
                let start = (row * self.query_heads + head * sharing + query % sharing) * head_size;
                start..start + head_size
            };

            let floats =
                scratch.floats((PAGE_TOKENS + 2 * count) * stride + count * size_of::<Softmax>() / 4);
            let (page, floats) = floats.split_at_mut(PAGE_TOKENS * stride);
            floats.fill(0.0);
            let (padded, floats) = floats.split_at_mut(count * stride);
            let (sums, softmaxes) = floats.split_at_mut(count * stride);
            let softmaxes: &mut [Softmax] = cast_slice_mut(softmaxes);
            softmaxes.iter_mut().for_each(|softmax| softmax.peak = f32::MIN);
            for (query, padded) in padded.chunks_exact_mut(stride).enumerate() {
                padded[..head_size].copy_from_slice(&queries[columns(query)]);
            }

            Arch::new().dispatch(Task {
                attention: self,
                span,
                head,
                page,
                queries: padded,
                sums,
                softmaxes,
            });

            for (query, (sums, softmax)) in sums.chunks_exact(stride).zip(softmaxes).enumerate() {
                // SAFETY: `out` is borrowed exclusively, and no other task has this row and this head.
                let out = unsafe { out.claim::<f32>(columns(query)) };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / softmax.total);
            }
        });
    }

    /// Widens the first `tokens` rows of a page. Later ones may hold anything, and are never read.
    fn widen_page(&self, cache: &Buffer, page: usize, head: usize, tokens: usize, out: &mut [f32]) {
        let CacheLayout { dtype, head_size, .. } = self.layout;
        let stored = cache.get(cached_bytes(self.layout, page, head, 0..tokens));
        let stride = out.len() / PAGE_TOKENS;
        if stride == head_size {
            return convert::widen(dtype, stored, &mut out[..tokens * stride]);
        }
        for (stored, out) in stored.chunks_exact(stored.len() / tokens).zip(out.chunks_exact_mut(stride)) {
            convert::widen(dtype, stored, &mut out[..head_size]);
            out[head_size..].fill(0.0);
        }
    }
}

/// One query's softmax over the pages so far.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Softmax {
    /// The current page's scores, until [`Self::absorb`] makes weights of them.
    weights: [f32; PAGE_TOKENS],
    peak: f32,
    total: f32,
    /// What brings the earlier pages' weights into line with the current one's.
    decay: f32,
}

impl Softmax {
    #[inline(always)]
    fn absorb(&mut self) {
        let peak = self.peak.max(math::peak(&self.weights));
        for weight in &mut self.weights {
            *weight = math::exp(*weight - peak);
        }
        (self.decay, self.peak) = (math::exp(self.peak - peak), peak);
        self.total = self.total * self.decay + math::reduce(&self.weights, 0.0, |x| x, |a, b| a + b);
    }
}

struct Task<'a> {
    attention: &'a Attention<'a>,
    span: &'a Span,
    head: usize,
    /// Holds a page's keys and then its values, since both would crowd the first-level cache.
    page: &'a mut [f32],
    queries: &'a [f32],
    sums: &'a mut [f32],
    softmaxes: &'a mut [Softmax],
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // The usual head sizes become constants, so that their loops unroll.
        match self.queries.len() / self.softmaxes.len() {
            64 => self.attend(simd, 64 / S::F32_LANES),
            128 => self.attend(simd, 128 / S::F32_LANES),
            stride => self.attend(simd, stride / S::F32_LANES),
        }
    }
}

impl Task<'_> {
    /// `vectors` is the length of a padded head.
    #[inline(always)]
    fn attend<S: Simd>(self, simd: S, vectors: usize) {
        let Self { attention, span, head, page, queries, sums, softmaxes } = self;
        let (queries, sums): (&[S::f32s], &mut [S::f32s]) = (cast_slice(queries), cast_slice_mut(sums));
        let sharing = softmaxes.len() / span.rows.len();
        let end = span.position + span.rows.len();
        let first_page = (span.position + 1).saturating_sub(attention.window) / PAGE_TOKENS;
        for start in (first_page * PAGE_TOKENS..end).step_by(PAGE_TOKENS) {
            let number = attention.page_table[span.first_page + start / PAGE_TOKENS] as usize;
            let tokens = PAGE_TOKENS.min(end - start);
            let visible =
                |query: usize| tokens.min((span.position + query / sharing + 1).saturating_sub(start));

            let expired = |query: usize| {
                tokens.min(
                    (span.position + query / sharing + 1)
                        .saturating_sub(attention.window)
                        .saturating_sub(start),
                )
            };

            attention.widen_page(attention.keys, number, head, tokens, page);
            for (index, softmax) in softmaxes.iter_mut().enumerate() {
                let query = &queries[index * vectors..][..vectors];
                let (scores, hidden) = softmax.weights.split_at_mut(visible(index));
                hidden.fill(f32::NEG_INFINITY);
                let done = score::<S, 8>(simd, query, cast_slice(page), attention.scale, scores, 0);
                score::<S, 1>(simd, query, cast_slice(page), attention.scale, scores, done);
                softmax.weights[..expired(index)].fill(f32::NEG_INFINITY);
            }
            for softmax in softmaxes.iter_mut() {
                softmax.absorb();
            }

            attention.widen_page(attention.values, number, head, tokens, page);
            for (index, softmax) in softmaxes.iter().enumerate() {
                let (sums, weights) =
                    (&mut sums[index * vectors..][..vectors], &softmax.weights[..visible(index)]);
                let done = blend::<S, 8>(simd, weights, cast_slice(page), softmax.decay, sums, 0);
                blend::<S, 1>(simd, weights, cast_slice(page), softmax.decay, sums, done);
            }
        }
    }
}

/// Scores keys from `first` on, `KEYS` at a time, and returns where it stopped.
#[inline(always)]
fn score<S: Simd, const KEYS: usize>(
    simd: S,
    query: &[S::f32s],
    keys: &[S::f32s],
    scale: f32,
    scores: &mut [f32],
    mut first: usize,
) -> usize {
    for scores in scores[first..].as_chunks_mut::<KEYS>().0 {
        let keys = &keys[first * query.len()..][..KEYS * query.len()];
        let mut sums = [simd.splat_f32s(0.0); KEYS];
        for (index, &part) in query.iter().enumerate() {
            for (key, sum) in sums.iter_mut().enumerate() {
                *sum = simd.mul_add_e_f32s(part, keys[key * query.len() + index], *sum);
            }
        }
        for (score, sum) in scores.iter_mut().zip(sums) {
            *score = simd.reduce_sum_f32s(sum) * scale;
        }
        first += KEYS;
    }
    first
}

/// Decays the sums from `first` on and adds the weighted values, `WIDTH` vectors at a time. Returns where
/// it stopped.
#[inline(always)]
fn blend<S: Simd, const WIDTH: usize>(
    simd: S,
    weights: &[f32],
    values: &[S::f32s],
    decay: f32,
    sums: &mut [S::f32s],
    mut first: usize,
) -> usize {
    let vectors = sums.len();
    for out in sums[first..].as_chunks_mut::<WIDTH>().0 {
        let mut sums = *out;
        for sum in &mut sums {
            *sum = simd.mul_f32s(*sum, simd.splat_f32s(decay));
        }
        for (&weight, value) in weights.iter().zip(values.chunks_exact(vectors)) {
            for (sum, &value) in sums.iter_mut().zip(&value[first..first + WIDTH]) {
                *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), value, *sum);
            }
        }
        *out = sums;
        first += WIDTH;
    }
    first
}
