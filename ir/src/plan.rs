//! What the compiler hands to the runtime: kernels, and where their operands lie. Any executor can run it.

use serde::{Deserialize, Serialize};

use crate::parallel::Shard;
use crate::{Bucket, DType, Function, Input, Scalar, Type};

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// Every arena offset is a multiple of this.
pub const ARENA_ALIGNMENT: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub weights: Vec<Recipe>,
    pub caches: Vec<CacheLayout>,
    /// Fused groups, shared between layers and buckets. Each has at most one anchor.
    pub kernels: Vec<Function>,
    pub schedules: Vec<Schedule>,
    /// The size of the one arena that holds every bucket's activations.
    pub arena_bytes: usize,
    /// The width of the logits.
    pub vocabulary: usize,
    /// The most tokens in a sequence, if the model looks positions up in a table.
    pub positions: Option<usize>,
    pub numerics: Numerics,
    /// The length of [`Input::LongerThan`], if the model reads that.
    pub longest_short: Option<usize>,
}

/// What a token's results may depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Numerics {
    /// Each bucket rounds and sums in whatever way is quickest for it.
    #[default]
    Fast,
    /// Only on its own sequence, to the last bit, whatever the bucket and the other tokens of its step.
    BatchInvariant,
}

/// How to make one resident matrix while the checkpoint loads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Recipe {
    pub ty: Type,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    /// The rows of these checkpoint tensors, one after another.
    Stack(Vec<Part>),
    Table(Vec<Scalar>),
}

/// A checkpoint tensor, or a rank's shard of one, as wide as its recipe.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub rows: usize,
    pub shard: Option<Shard>,
}

/// One cache of keys or of values, which a GPU lays out as `[page][head][PAGE_TOKENS][head_size]`.
///
/// All caches number their pages alike, so one page table serves them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheLayout {
    pub dtype: DType,
    pub heads: usize,
    pub head_size: usize,
}

/// One bucket's step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub bucket: Bucket,
    pub calls: Vec<Call>,
    /// The arena offset of the logits: a row of f32 for each output.
    pub logits: usize,
    /// The cost model's time for a full step, in nanoseconds. Zero if the passes did not price it.
    pub estimated_ns: u64,
}

/// One run of a kernel. No result in the arena overlaps an argument or another result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub kernel: usize,
    pub arguments: Vec<Place>,
    /// An appended cache has the place of the cache that it came from.
    pub results: Vec<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// A dense row-major matrix at this byte offset.
    Arena(usize),
    Weight(usize),
    Cache(usize),
    Input(Input),
}

impl Plan {
    pub fn weight_bytes(&self) -> usize {
        self.weights.iter().map(Recipe::bytes).sum()
    }

    /// The bytes that one page takes across all caches.
    pub fn page_bytes(&self) -> usize {
        self.caches.iter().map(|cache| cache.page_bytes()).sum()
    }

    /// How many ranks run the plan together. Its weights, caches and arena are those of one.
    pub fn ranks(&self) -> usize {
        self.kernels.iter().map(Function::ranks).max().unwrap_or(1)
    }

    pub fn buckets(&self) -> Vec<Bucket> {
        self.schedules.iter().map(|schedule| schedule.bucket).collect()
    }
}

impl Recipe {
    pub fn bytes(&self) -> usize {
        self.ty.fixed_rows().unwrap_or(0) * self.ty.row_bytes()
    }
}

impl CacheLayout {
    pub fn page_bytes(self) -> usize {
        self.heads * PAGE_TOKENS * self.head_size * self.dtype.bytes()
    }
}
