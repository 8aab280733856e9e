//! Attention kernels. A decode bucket needs one, and a mixed bucket a second for its longer chunks.

use anyhow::{Result, ensure};
use ingot_ir::launch::{AttentionWork, Launch, TensorMap};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, DType, Function, Numerics, Op, Phase, Target, Value};

use crate::attention_kernel::{AttentionChooser, AttentionKernel};
use crate::emit::{MOST_LANES, Purpose, literal};
use crate::program::{MainLoop, Program, Source};
use crate::wgmma::{self, Form};

pub const HEAD_SIZES: [usize; 5] = [64, 80, 96, 128, 256];

/// The most query heads that one decode block serves.
const DECODE_HEADS: usize = 8;
/// About how many parts a long context is split into, and the most columns of each that are quick to collect.
const LONG_PARTS: usize = 16;
const COLLECTED_COLUMNS: usize = 512;
/// The columns of results that a decode block's warps can leave in static shared memory.
const DECODE_RESULTS: usize = 8192;
const SLAB_TOKENS: usize = 16;
/// Contexts up to these lengths stay whole: as a rule, and when most of the card would be idle.
const UNSPLIT_TOKENS: usize = 512;
const UNSPLIT_WHEN_IDLE: usize = 192;

/// The rows of a prefill block: tokens times the query heads that share a cached head.
const PREFILL_ROWS: usize = 128;
/// What attending to shared prefixes apart adds to a layer.
const SHARED_PASS_NS: f64 = 25_000.0;

pub struct Attention<'a> {
    kernel: &'a Function,
    anchor: Value,
    dtype: DType,
    cached: DType,
    head: usize,
    scale: f32,
    /// Zero if there is none.
    window: u32,
    query_heads: usize,
    kv_heads: usize,
    bucket: Bucket,
    target: &'a Target,
    /// Whether one kernel takes every token, so that a decode has the bits of a prefill.
    is_invariant: bool,
    chosen: Option<AttentionKernel>,
}

impl<'a> Attention<'a> {
    pub fn new(
        kernel: &'a Function,
        anchor: Value,
        bucket: Bucket,
        numerics: Numerics,
        target: &'a Target,
    ) -> Result<Self> {
        let node = &kernel[anchor];
        let Op::Attention { head, scale, window } = node.op else {
            unreachable!("the anchor is not attention")
        };
        let [queries, keys] = [0, 1].map(|index| kernel[node.operands[index]].ty);
        ensure!(
            HEAD_SIZES.contains(&head),
            "attention on a GPU needs one of the head sizes {HEAD_SIZES:?}, not {head}"
        );
        ensure!(node.ty.dtype == queries.dtype, "attention on a GPU must return its queries' type");
        ensure!(scale.get().is_normal() && scale.get() > 0.0, "attention on a GPU needs a positive scale");
        ensure!(
            queries.cols / keys.cols <= PREFILL_ROWS,
            "at most {PREFILL_ROWS} query heads can share a cached one"
        );
        let (query_heads, kv_heads) = (queries.cols / head, keys.cols / head);
        Ok(Self {
            kernel,
            anchor,
            dtype: queries.dtype,
            cached: keys.dtype,
            head,
            scale: scale.get(),
            window: window.map_or(0, |window| window.get().min(i32::MAX as u32)),
            query_heads,
            kv_heads,
            bucket,
            target,
            is_invariant: numerics == Numerics::BatchInvariant,
            chosen: None,
        })
    }

    /// The usual comes first. Batch invariance needs the same one in every bucket.
    pub fn kernels(&self) -> Vec<AttentionKernel> {
        if self.bucket.phase == Phase::Decode && !self.is_invariant {
            let usual = self.decode_warps();
            let others = [4, 6, 8].into_iter().filter(|warps| *warps != usual && self.fits_warps(*warps));
            return [usual]
                .into_iter()
                .chain(others)
                .map(|warps| AttentionKernel::Decode { warps })
                .collect();
        }
        // The widest heads leave no registers for a tile's own sums.
        let has_wgmma = self.target.sm == Some(90) && !(self.is_wide() && self.cached == DType::E4M3);
        match (has_wgmma, self.is_invariant) {
            (true, true) => vec![AttentionKernel::WgmmaPrefill],
            (true, false) => vec![AttentionKernel::WgmmaPrefill, AttentionKernel::MmaPrefill],
            (false, _) => vec![AttentionKernel::MmaPrefill],
        }
    }

    pub fn with(self, choose: AttentionChooser) -> Self {
        Self { chosen: Some(choose(self.bucket, &self.kernels())), ..self }
    }

    pub fn sources(&self) -> Vec<Source> {
        match self.bucket.phase {
            _ if self.is_invariant => vec![self.prefill()],
            Phase::Decode => vec![self.decode()],
            Phase::Mixed => vec![self.prefill(), self.decode()],
        }
    }

    pub fn work(&self) -> AttentionWork {
        AttentionWork {
            has_decodes: !self.is_invariant,
            decode_items: (self.target.cores * (self.resident_warps() / self.decode_warps())
                / self.blocks_per_item())
            .max(1),
            unsplit_tokens: if 4 * self.decode_blocks() <= self.target.cores {
                UNSPLIT_WHEN_IDLE
            } else {
                UNSPLIT_TOKENS
            },
            decode_granule: SLAB_TOKENS * self.decode_warps(),
            prefill_items: (self.target.cores / self.kv_heads).max(1),
            prefill_tokens: PREFILL_ROWS / (self.query_heads / self.kv_heads),
            least_shared_tokens: (self.bucket.phase == Phase::Mixed
                && self.window == 0
                && !self.is_invariant)
                .then(|| {
                    // A prefix that many sequences read comes from L2.
                    let token_bytes = 2 * self.kv_heads * self.head * self.cached.bytes();
                    (SHARED_PASS_NS * self.target.cache_bandwidth) as usize / token_bytes
                }),
        }
    }

    /// The mailbox bytes and the counters that this many partial results need.
    pub fn workspace(&self, places: usize) -> (usize, usize) {
        (places * self.query_heads * self.head * size_of::<u64>(), self.blocks_per_item())
    }

    fn blocks_per_item(&self) -> usize {
        self.blocks_serving(self.decode_heads())
    }

    fn blocks_serving(&self, heads: usize) -> usize {
        self.kv_heads * (self.query_heads / self.kv_heads).div_ceil(heads)
    }

    /// Blocks take fewer heads each if even a long context would leave multiprocessors idle.
    fn decode_heads(&self) -> usize {
        let most = (self.query_heads / self.kv_heads).min(DECODE_HEADS);
        let few = most.min(COLLECTED_COLUMNS / self.head);
        let has_room = self.bucket.outputs * self.blocks_serving(few) * LONG_PARTS <= self.target.cores;
        if has_room { few } else { most }
    }

    /// In a full step, before any context is split.
    fn decode_blocks(&self) -> usize {
        self.bucket.outputs * self.blocks_per_item()
    }

    fn is_wide(&self) -> bool {
        self.head > 128
    }

    /// The decode warps that a multiprocessor's registers hold.
    fn resident_warps(&self) -> usize {
        if self.is_wide() { 8 } else { 12 }
    }

    /// The columns of the result that one decode block computes.
    fn decode_outputs(&self) -> usize {
        self.decode_heads() * self.head
    }

    fn fits_warps(&self, warps: usize) -> bool {
        self.bucket.phase == Phase::Decode && warps * self.decode_outputs() <= DECODE_RESULTS
    }

    /// Wide blocks finish a context sooner, and narrow ones overlap each other's starts and ends.
    fn decode_warps(&self) -> usize {
        if let Some(AttentionKernel::Decode { warps }) = self.chosen {
            return warps;
        }
        let is_one_wave =
            |warps: &usize| self.decode_blocks() <= self.target.cores * (self.resident_warps() / warps);
        [8, 6].into_iter().filter(|&warps| self.fits_warps(warps)).find(is_one_wave).unwrap_or(4)
    }

    fn decode(&self) -> Source {
        let warps = self.decode_warps();
        let mut program =
            self.program(self.decode_outputs().div_ceil(32 * warps).next_power_of_two().min(MOST_LANES / 2));
        // One warp must hold a whole head, to share a norm of it.
        let lanes = if self.is_wide() { MOST_LANES } else { MOST_LANES / 2 };
        for (name, &operand) in ["query", "key", "value"].iter().zip(&self.kernel[self.anchor].operands) {
            program.row_function(name, Purpose::Return(operand), self.head, lanes);
        }
        // Few blocks' registers hold too few bytes to cover main memory's delay, and so do any in FP8.
        let stays_ahead = warps == 8 || self.cached == DType::E4M3;
        // A mixed step may have few decodes or none, so it has few blocks, which claim items.
        let claims = self.bucket.phase == Phase::Mixed;
        let work = self.work();
        let items = if claims { work.decode_items } else { work.most_decode_items(self.bucket.outputs) };
        program.finish(MainLoop {
            header: "attention_decode.cuh",
            call: format!("decode_attention<{warps}, {}, {stays_ahead}, {claims}>", self.decode_heads()),
            declarations: String::new(),
            resident_blocks: self.resident_warps() / warps,
            launch: Launch {
                grid: [self.blocks_per_item(), items],
                threads: 32 * warps,
                ..Launch::default()
            },
        })
    }

    fn prefill(&self) -> Source {
        let mut program = self.program(MOST_LANES);
        program.address("queries", self.kernel[self.anchor].operands[0]);
        let is_wgmma = self.chosen == Some(AttentionKernel::WgmmaPrefill);
        program.finish(if is_wgmma { self.wgmma_prefill() } else { self.mma_prefill() })
    }

    /// A head in shared memory, which holds it in runs of 128 bytes.
    fn row_bytes(&self, dtype: DType) -> usize {
        (self.head * dtype.bytes()).next_multiple_of(128)
    }

    fn mma_prefill(&self) -> MainLoop {
        let shared_bytes = |keys: usize| (4 * keys + PREFILL_ROWS) * self.row_bytes(self.dtype);
        let most_keys = if self.is_wide() { PAGE_TOKENS / 2 } else { PAGE_TOKENS };
        let keys =
            if shared_bytes(most_keys) <= self.target.shared_bytes { most_keys } else { most_keys / 2 };
        let decodes = if self.is_invariant { self.bucket.outputs } else { 0 };
        let units = self.bucket.tokens.div_ceil(self.work().prefill_tokens).max(decodes) * self.kv_heads;
        let warps = PREFILL_ROWS / 16;
        MainLoop {
            header: "attention_prefill_mma.cuh",
            call: format!("mma_prefill_attention<{warps}, {keys}>"),
            declarations: String::new(),
            resident_blocks: 1,
            launch: Launch {
                grid: [units.max(self.target.cores), 1],
                threads: 32 * warps,
                shared_bytes: shared_bytes(keys),
                ..Launch::default()
            },
        }
    }

    fn wgmma_prefill(&self) -> MainLoop {
        let (groups, keys) = (PREFILL_ROWS / 64, if self.is_wide() { PAGE_TOKENS } else { 2 * PAGE_TOKENS });
        let declare = |name, form, cols| wgmma::declare(name, form, self.cached, cols);
        let (form, cols, turned_bytes) = match self.cached {
            DType::E4M3 => (Form::Registers, self.head, self.head * keys),
            _ => (Form::RegistersByTransposed, self.head.next_multiple_of(64), 0),
        };
        let shared_bytes = |(stages, buffers): (usize, usize)| {
            stages * (2 * keys * self.row_bytes(self.cached) + turned_bytes)
                + buffers * PREFILL_ROWS * self.row_bytes(self.dtype)
        };
        let fits = |&depths: &_| shared_bytes(depths) < self.target.shared_bytes;
        let depths @ (stages, buffers) = [(3, 2), (2, 2)].into_iter().find(fits).unwrap_or((2, 1));
        let map = |cache: &Value| TensorMap {
            operand: cache.index(),
            rows: None,
            cols: self.head * self.cached.bytes() / 2,
            box_rows: PAGE_TOKENS,
            box_cols: 64,
        };
        let supply = format!("AttentionSupply<Program, {groups}, {keys}, {stages}>");
        MainLoop {
            header: "attention_prefill_wgmma.cuh",
            call: format!("wgmma_prefill_attention<Attender<{supply}, Scores, Weigh, {cols}>, {buffers}>"),
            declarations: declare("Scores", Form::Shared, keys) + &declare("Weigh", form, cols),
            resident_blocks: 1,
            launch: Launch {
                grid: [self.target.cores, 1],
                threads: 128 * (groups + 1),
                shared_bytes: shared_bytes(depths),
                maps: self.kernel[self.anchor].operands[1..].iter().map(map).collect(),
                ..Launch::default()
            },
        }
    }

    fn program(&self, output_lanes: usize) -> Program<'a> {
        let mut program = Program::new(self.kernel);
        program.line(format!("using Element = {};", self.dtype));
        program.line(format!("using Cached = {};", self.cached));
        program.constant("HEAD", self.head);
        program.constant("QUERY_HEADS", self.query_heads);
        program.constant("KV_HEADS", self.kv_heads);
        program.constant("WINDOW", self.window);
        program.constant("SCALE", literal(self.scale));
        for (name, &cache) in ["keys", "values"].iter().zip(&self.kernel[self.anchor].operands[1..]) {
            // An append in this kernel updates its operand in place.
            program.address(name, self.kernel[cache].operands.first().copied().unwrap_or(cache));
        }
        program.row_function(
            "output",
            Purpose::Store(&self.kernel.results),
            self.query_heads * self.head,
            output_lanes,
        );
        program
    }
}
