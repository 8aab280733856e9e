//! The boundary between the scheduler and the executors.

use std::ops::Range;

use anyhow::Result;
use ingot_ir::{Bucket, Phase};

use crate::speculation::{Lane, Speculation, Verdict};

/// The most alternatives that one output can report.
pub const MAX_TOP_LOGPROBS: usize = 32;

/// The most logit edits that one step can carry.
pub const MAX_EDITS: usize = 1 << 20;

/// Runs steps in the order that they are launched.
pub trait Executor: Send {
    fn capacity(&self) -> &Capacity;

    /// Only an executor that speculates may be given a step with lanes.
    fn speculation(&self) -> Option<&Speculation> {
        None
    }

    /// Starts a step, and may return before it ends. At most two steps may be unfinished.
    fn launch(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest unfinished step, and returns a sample for each of its outputs.
    fn finish(&mut self) -> Result<Vec<Sample>>;

    /// One for each lane of the step that finished last.
    fn verdicts(&self) -> &[Verdict] {
        &[]
    }

    /// The logits of the last step, a row for each output, when no step is unfinished. For checking
    /// accuracy: rows with edits or masks may hold either the raw or the edited values.
    fn logits(&mut self) -> Result<Vec<Vec<f32>>>;
}

/// What an executor was built to hold.
#[derive(Clone, Debug)]
pub struct Capacity {
    /// In the order of the plan's schedules.
    pub buckets: Vec<Bucket>,
    /// Pages in the KV pool.
    pub pages: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    pub vocabulary: usize,
    /// A sequence with more tokens than this is computed in another way, from its first on.
    pub longest_short: Option<usize>,
}

/// How large to make an executor's KV pool.
#[derive(Clone, Copy, Debug)]
pub struct PoolOptions {
    /// The most tokens in one sequence.
    pub context: usize,
    /// The pool's exact size, if the user chose one.
    pub bytes: Option<usize>,
    /// Otherwise, the share of a GPU's memory that everything together may take.
    pub gpu_memory_utilization: f64,
    /// Fills the pool and the arena with NaN, so that a test notices any read of unwritten memory.
    pub poison: bool,
}

/// A flat list of tokens from many sequences.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// An index into [`Capacity::buckets`]. The step fits that bucket's caps and phase.
    pub bucket: usize,
    pub tokens: Vec<Token>,
    /// These partition `tokens`, in order.
    pub chunks: Vec<Chunk>,
    /// The rows of the chunks whose sequences are past [`Capacity::longest_short`].
    pub long_rows: Vec<Range<usize>>,
    pub pages: Vec<u32>,
    /// In the order of their rows. There may be none.
    pub outputs: Vec<Output>,
    pub edits: Vec<Edit>,
    /// Bit sets of allowed tokens, each `vocabulary.div_ceil(32)` words long, lowest bit first.
    pub masks: Vec<u32>,
    /// In the order of their chunks.
    pub lanes: Vec<Lane>,
    /// The draft model's steps, which run first.
    pub drafting: Vec<Step>,
}

impl Step {
    /// The narrowest kind of bucket that can run this step.
    pub fn phase(&self) -> Phase {
        let tokens = self.tokens.len();
        if self.chunks.len() == tokens && self.outputs.len() == tokens { Phase::Decode } else { Phase::Mixed }
    }

    /// The tokens of lanes, less each one's first. A bucket counts each as one more sequence.
    pub fn extra_lane_tokens(&self) -> usize {
        self.lanes.iter().map(|lane| self.chunks[lane.chunk].rows.len() - 1).sum()
    }

    pub fn push_chunk(&mut self, tokens: impl Iterator<Item = Token>, position: usize, pages: &[u32]) {
        let (first_row, first_page) = (self.tokens.len(), self.pages.len());
        self.tokens.extend(tokens);
        self.pages.extend_from_slice(pages);
        self.chunks.push(Chunk {
            rows: first_row..self.tokens.len(),
            position,
            pages: first_page..self.pages.len(),
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Known(u32),
    /// Whatever this output of the previously launched step turns out to be. That lets the host run ahead.
    Sampled {
        output: u32,
    },
}

impl Token {
    /// Holds the place of a token in a [`Lane`].
    pub const UNSETTLED: Self = Self::Known(0);
}

/// Consecutive tokens of one sequence. A decode is a chunk of one.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// In [`Step::tokens`].
    pub rows: Range<usize>,
    /// The position of the first token. Earlier steps have cached all before it.
    pub position: usize,
    /// In [`Step::pages`]: the sequence's pages, from its first to the one that holds the chunk's last token.
    pub pages: Range<usize>,
}

/// A token whose logits are wanted, and what to do with them.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// In [`Step::tokens`].
    pub row: usize,
    pub draw: Draw,
    /// Report this token instead of drawing one, as when scoring a prompt. Excludes edits and a mask.
    pub forced: Option<u32>,
    /// Report logprobs, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// In [`Step::edits`], naming each token at most once.
    pub edits: Range<usize>,
    /// Where this output's bit set starts in [`Step::masks`].
    pub mask: Option<usize>,
}

/// How to draw a token from edited and masked logits.
///
/// With `z = logit / temperature`, a token stays in the draw if fewer than `top_k` tokens have a larger
/// logit, if those hold less than `top_p` of the probability that `top_k` leaves, and if its probability is
/// at least `min_p` of the largest. The one with the largest `z - ln(-ln(1 - u))` wins, where
/// `u = (high 32 bits of splitmix64's finaliser of (key + token * 0x9e3779b97f4a7c15) + 0.5) / 2³²`.
/// Ties go to the lowest id.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Zero takes the largest logit.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// From [`draw_key`].
    pub key: u64,
}

impl Default for Draw {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, key: 0 }
    }
}

/// A well-mixed hash of a sequence's seed and the position that a token is drawn for.
pub fn draw_key(seed: u64, position: usize) -> u64 {
    mix(mix(seed).wrapping_add(position as u64))
}

/// One round of splitmix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Changes one logit: a positive one is divided by `penalty` and any other multiplied, then `bias` is added.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    pub token: u32,
    pub penalty: f32,
    pub bias: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// `None` if a logit was NaN or +∞, or every one was −∞. A [`Token::Sampled`] then reads as token 0.
    pub token: Option<u32>,
    pub logprobs: Option<Logprobs>,
}

impl Sample {
    /// The token as a later step reads it.
    pub fn fed_back(&self) -> u32 {
        self.token.unwrap_or(0)
    }
}

/// Logprobs of the raw logits, before edits, masks and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// One more than the number of likelier tokens.
    pub rank: u32,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}
