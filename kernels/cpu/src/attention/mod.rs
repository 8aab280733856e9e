//! Causal attention over a paged cache.

mod cache;
mod group;
mod softmax;

use std::ops::Range;
use std::sync::OnceLock;

pub use self::cache::{Cache, Role};
use self::group::Group;
use crate::{Buffer, Strided, Threads, vectorised};

/// The most tokens that one [`Span`] should have, so that its scores stay in a core's own cache.
pub const SPAN_TOKENS: usize = 24;

/// With fewer groups than this for each thread, their blocks become tasks of their own.
const GROUPS_PER_THREAD: usize = 4;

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
    pub queries: Strided<'a>,
    /// The row of the step that the queries and the results start with.
    pub first_row: usize,
    pub query_heads: usize,
    pub keys: &'a Cache,
    pub values: &'a Cache,
    pub page_table: &'a [u32],
    pub scale: f32,
    /// How many keys a token sees, its own included.
    pub window: usize,
}

impl Attention<'_> {
    /// Writes a dense row of f32 for each token of `spans`, which must follow one another.
    pub fn run(&self, spans: &[Span], out: &mut Buffer, threads: &mut Threads) {
        assert!(spans.is_sorted_by(|a, b| a.rows.end == b.rows.start), "spans must follow one another");
        assert_eq!((self.keys.role, self.values.role), (Role::Keys, Role::Values));
        let (heads, width) = (self.keys.layout.heads, self.query_heads * self.keys.layout.head_size);
        // Later tokens see more keys, so they start first.
        let groups = spans.iter().rev().flat_map(|span| (0..heads).map(move |head| (span, head)));
        let groups: Vec<Group> = groups.map(|(span, head)| Group { attention: self, span, head }).collect();
        let shared_out = SharedBlocks::attend(&groups, threads);

        threads.run(groups.len(), &|index, scratch| {
            let (group, len) = (groups[index], groups[index].softmax_len());
            let mut work = group.prepare(scratch);
            work.merged.chunks_exact_mut(len).for_each(softmax::clear);
            for block in group.blocks() {
                let ready = shared_out.get(index, block);
                if ready.is_none() {
                    group.attend(block, &mut work);
                }
                let latest = ready.unwrap_or(work.latest);
                let rows = work.merged.chunks_exact_mut(len).zip(latest.chunks_exact(len));
                vectorised!(|fma| for (merged, latest) in rows {
                    softmax::merge(fma, merged, latest);
                });
            }
            vectorised!(for (merged, (row, cols)) in work.merged.chunks_exact_mut(len).zip(group.places()) {
                let start = (row - self.first_row) * width;
                // SAFETY: `out` is borrowed exclusively, and no other group has this row and this head.
                softmax::finish(merged, unsafe { out.claim(start + cols.start..start + cols.end) });
            });
        });
    }
}

/// Softmaxes that were computed ahead of their groups, so that a few long contexts occupy every thread.
struct SharedBlocks {
    /// A group's index and a block's, in order.
    blocks: Vec<(usize, usize)>,
    softmaxes: Vec<OnceLock<Vec<f32>>>,
}

impl SharedBlocks {
    fn attend(groups: &[Group], threads: &mut Threads) -> Self {
        let is_worthwhile = threads.count() > 1 && groups.len() < GROUPS_PER_THREAD * threads.count();
        let long = groups.iter().enumerate().filter(|(_, group)| is_worthwhile && group.blocks().len() > 1);
        let blocks: Vec<_> =
            long.flat_map(|(index, group)| group.blocks().map(move |block| (index, block))).collect();
        let softmaxes = vec![OnceLock::new(); blocks.len()];
        threads.run(blocks.len(), &|task, scratch| {
            let (group, block) = (groups[blocks[task].0], blocks[task].1);
            let mut work = group.prepare(scratch);
            group.attend(block, &mut work);
            softmaxes[task].get_or_init(|| work.latest.to_vec());
        });
        Self { blocks, softmaxes }
    }

    fn get(&self, group: usize, block: usize) -> Option<&[f32]> {
        self.softmaxes[self.blocks.binary_search(&(group, block)).ok()?].get().map(Vec::as_slice)
    }
}
