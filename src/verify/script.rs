//! The steps that a model is checked on.

use std::ops::Range;

use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Phase, Plan, interpret};
use ingot_runtime::step::{Output, PoolOptions, Step, Token};
use itertools::Itertools;

/// Enough for a GPU to split a context, and for the CPU to cross a page.
const GPU_HISTORY: usize = 600;
const CPU_HISTORY: usize = 70;

/// The CPU's kernels are the same for any number of rows, and slow for many.
const MOST_CPU_TOKENS: usize = 24;

/// After its first, a mixed step's chunks have these lengths in turn.
const CHUNKS: [usize; 3] = [1, 5, 150];

/// Enough decodes for a GPU to read their prefix once.
const SHARING_DECODES: usize = 6;

/// The interpreter takes about a second for each token and billion weights.
const PROBE_TOKENS: usize = 3;

/// One sequence, the history, is cached first, in the pool's first pages. The others of a full step each start
/// with some of those pages, and go on in pages of their own. The probe has the page after the history's.
pub struct Script<'a> {
    plan: &'a Plan,
    /// The one that caches the history.
    pub filling_bucket: usize,
    history: usize,
    context: usize,
    most_tokens: usize,
}

impl<'a> Script<'a> {
    /// `context` is the most tokens that the model allows in a sequence.
    pub fn new(plan: &'a Plan, context: usize, is_gpu: bool, history: Option<usize>) -> Self {
        let buckets = plan.buckets();
        let largest = buckets.iter().map(|bucket| bucket.tokens).max().unwrap_or(1);
        let longest = context.min(plan.positions.unwrap_or(usize::MAX));
        let history = history.unwrap_or(if is_gpu { GPU_HISTORY } else { CPU_HISTORY }).min(longest / 2);
        Self {
            plan,
            filling_bucket: buckets.iter().position_max().unwrap_or(0),
            history,
            context: longest.min(history + largest.max(PROBE_TOKENS)),
            most_tokens: if is_gpu { largest } else { MOST_CPU_TOKENS },
        }
    }

    /// Just large enough, and poisoned so that a read of unwritten memory shows.
    pub fn pool(&self) -> PoolOptions {
        let used = (0..self.plan.schedules.len())
            .flat_map(|bucket| [Some(self.full_step(bucket)), self.shared_step(bucket)])
            .flatten()
            .flat_map(|step| step.pages);
        let pages = used.fold(self.probe_page(), u32::max) as usize + 1;
        let bytes = Some(pages * self.plan.page_bytes().max(1));
        PoolOptions { context: self.context, bytes, gpu_memory_utilization: 1.0, poison: true }
    }

    pub fn history(&self) -> Vec<Step> {
        self.sequence(self.filling_bucket, self.history, 0, 1)
    }

    /// Every token of the probe is an output.
    pub fn probe(&self, bucket: usize) -> Vec<Step> {
        self.sequence(bucket, PROBE_TOKENS.min(self.context), self.probe_page(), PROBE_TOKENS)
    }

    pub fn probe_tokens(&self) -> Vec<interpret::Token> {
        let token =
            |position| interpret::Token { id: self.id(0, position), sequence: 0, position, is_output: true };
        (0..PROBE_TOKENS.min(self.context)).map(token).collect()
    }

    /// As many tokens and outputs as the bucket holds. The first chunk continues the history.
    pub fn full_step(&self, bucket: usize) -> Step {
        let caps = self.plan.schedules[bucket].bucket;
        let (tokens, mut step) = (caps.tokens.min(self.most_tokens), Step { bucket, ..Step::default() });
        let mut free_pages = self.probe_page() + 1..;
        for sequence in 0..caps.outputs {
            let (left, seats) = (tokens - step.tokens.len(), caps.outputs - sequence);
            let wanted = match caps.phase {
                Phase::Decode => 1,
                Phase::Mixed if sequence == 0 => left.div_ceil(2),
                Phase::Mixed => CHUNKS[(sequence - 1) % CHUNKS.len()],
            };
            let shared = sequence % (self.history / PAGE_TOKENS + 1);
            let (start, shared) =
                if sequence == 0 { (self.history, usize::MAX) } else { (shared * PAGE_TOKENS, shared) };
            let end = self.context.min(start + if seats == 1 { left } else { wanted.min(left) });
            if start < end {
                let pages = (0..).take(shared).chain(&mut free_pages);
                self.add_chunk(&mut step, sequence, start..end, pages);
            }
        }
        with_outputs(step, caps.outputs)
    }

    /// Decodes that all continue the history's full pages. `None` if it has none.
    pub fn shared_step(&self, bucket: usize) -> Option<Step> {
        let (shared, mut step) = (self.history / PAGE_TOKENS, Step { bucket, ..Step::default() });
        let (start, mut free_pages) = (shared * PAGE_TOKENS, self.probe_page() + 1..);
        for sequence in 0..self.plan.schedules[bucket].bucket.outputs.min(SHARING_DECODES) {
            self.add_chunk(&mut step, sequence, start..start + 1, (0..).take(shared).chain(&mut free_pages));
        }
        (shared > 0).then(|| with_outputs(step, SHARING_DECODES))
    }

    /// The steps that take one sequence from its start, each with up to `outputs` outputs.
    fn sequence(&self, bucket: usize, length: usize, first_page: u32, outputs: usize) -> Vec<Step> {
        let caps = self.plan.schedules[bucket].bucket;
        let chunk = match caps.phase {
            Phase::Decode => 1,
            Phase::Mixed if outputs > caps.outputs => caps.outputs,
            Phase::Mixed => caps.tokens,
        };
        let step = |start: usize| {
            let mut step = Step { bucket, ..Step::default() };
            self.add_chunk(&mut step, 0, start..length.min(start + chunk), first_page..);
            with_outputs(step, outputs)
        };
        (0..length).step_by(chunk).map(step).collect()
    }

    fn add_chunk(
        &self,
        step: &mut Step,
        sequence: usize,
        positions: Range<usize>,
        pages: impl Iterator<Item = u32>,
    ) {
        let tokens = positions.clone().map(|position| Token::Known(self.id(sequence, position)));
        step.push_chunk(
            tokens,
            positions.start,
            &pages.take(positions.end.div_ceil(PAGE_TOKENS)).collect_vec(),
        );
    }

    fn id(&self, sequence: usize, position: usize) -> u32 {
        fastrand::Rng::with_seed((sequence << 32 | position) as u64).u32(..self.plan.vocabulary as u32)
    }

    fn probe_page(&self) -> u32 {
        self.context.div_ceil(PAGE_TOKENS) as u32
    }
}

/// Spreads up to `most` outputs evenly over the rows, ending with the last.
fn with_outputs(step: Step, most: usize) -> Step {
    let (rows, count) = (step.tokens.len(), most.min(step.tokens.len()));
    let outputs = (1..=count).map(|index| Output { row: index * rows / count - 1, ..Output::default() });
    Step { outputs: outputs.collect(), ..step }
}
