//! Attention kernels. A decode bucket needs one, and a mixed bucket a second for its longer chunks.

use anyhow::{Result, ensure};
use ingot_ir::launch::{AttentionWork, Launch, TensorMap};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, DType, Function, Op, Phase, Target, Value};

use crate::emit::{MOST_LANES, Purpose, literal};
use crate::program::{MainLoop, Program, Source};
use crate::wgmma::{self, Form};

pub const HEAD_SIZES: [usize; 2] = [64, 128];

/// The query heads that one decode block serves.
const DECODE_HEADS: usize = 8;
/// The decode warps that a multiprocessor's registers hold.
const RESIDENT_WARPS: usize = 12;
const SLAB_TOKENS: usize = 16;
const UNSPLIT_TOKENS: usize = 512;

/// The rows of a prefill block: tokens times the query heads that share a cached head.
const PREFILL_ROWS: usize = 128;
/// What attending to shared prefixes apart adds to a layer.
const SHARED_PASS_NS: f64 = 25_000.0;
const WGMMA_KEYS: usize = 128;
const WGMMA_STAGES: usize = 2;

pub struct Attention<'a> {
    kernel: &'a Function,
    anchor: Value,
    dtype: DType,
    head: usize,
    scale: f32,
    /// Zero if there is none.
    window: u32,
    query_heads: usize,
    kv_heads: usize,
    bucket: Bucket,
    target: &'a Target,
}

impl<'a> Attention<'a> {
    pub fn new(kernel: &'a Function, anchor: Value, bucket: Bucket, target: &'a Target) -> Result<Self> {
        let node = &kernel[anchor];
        let Op::Attention { head, scale, window } = node.op else {
            unreachable!("the anchor is not attention")
        };
        let [queries, keys] = [0, 1].map(|index| kernel[node.operands[index]].ty);
        ensure!(HEAD_SIZES.contains(&head), "attention on a GPU needs a head size of 64 or 128, not {head}");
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
            head,
            scale: scale.get(),
            window: window.map_or(0, |window| window.get().min(i32::MAX as u32)),
            query_heads,
            kv_heads,
            bucket,
            target,
        })
    }

    pub fn sources(&self) -> Vec<Source> {
        match self.bucket.phase {
            Phase::Decode => vec![self.decode()],
            Phase::Mixed => vec![self.prefill(), self.decode()],
        }
    }

    pub fn work(&self) -> AttentionWork {
        AttentionWork {
            decode_items: (self.target.cores * (RESIDENT_WARPS / self.decode_warps())
                / self.blocks_per_item())
            .max(1),
            unsplit_tokens: UNSPLIT_TOKENS,
            decode_granule: SLAB_TOKENS * self.decode_warps(),
            prefill_items: self.target.cores.div_ceil(self.kv_heads),
            prefill_tokens: PREFILL_ROWS / (self.query_heads / self.kv_heads),
            least_shared_tokens: (self.bucket.phase == Phase::Mixed && self.window == 0).then(|| {
                // A prefix that many sequences read comes from L2.
                let token_bytes = 2 * self.kv_heads * self.head * self.dtype.bytes();
                (SHARED_PASS_NS * self.target.cache_bandwidth) as usize / token_bytes
            }),
        }
    }

    /// The mailbox bytes and the counters that this many partial results need.
    pub fn workspace(&self, places: usize) -> (usize, usize) {
        (places * self.query_heads * self.head * size_of::<u64>(), self.blocks_per_item())
    }

    fn blocks_per_item(&self) -> usize {
        self.kv_heads * (self.query_heads / self.kv_heads).div_ceil(DECODE_HEADS)
    }

    /// Wide blocks finish a context sooner, and narrow ones overlap each other's starts and ends.
    fn decode_warps(&self) -> usize {
        let blocks = self.bucket.outputs * self.blocks_per_item();
        let is_one_wave = |warps: &usize| blocks <= self.target.cores * (RESIDENT_WARPS / warps);
        [8, 6].into_iter().filter(|_| self.bucket.phase == Phase::Decode).find(is_one_wave).unwrap_or(4)
    }

    fn decode(&self) -> Source {
        let warps = self.decode_warps();
        let outputs = (self.query_heads / self.kv_heads).min(DECODE_HEADS) * self.head;
        let mut program = self.program(outputs.div_ceil(32 * warps).next_power_of_two().min(MOST_LANES / 2));
        for (name, &operand) in ["query", "key", "value"].iter().zip(&self.kernel[self.anchor].operands) {
            program.row_function(name, Purpose::Return(operand), self.head, MOST_LANES / 2);
        }
        // Only a few blocks' worth of contexts can wait in L2 without crowding out the previous kernel.
        let is_sparse = self.bucket.phase == Phase::Decode && warps == 8;
        let ahead = if is_sparse { UNSPLIT_TOKENS / (warps * SLAB_TOKENS) - 1 } else { 0 };
        // A mixed step may have few decodes or none, so it has few blocks, which claim items.
        let claims = self.bucket.phase == Phase::Mixed;
        let items = self.work().most_decode_items(if claims { 0 } else { self.bucket.outputs });
        program.finish(MainLoop {
            header: "attention_decode.cuh",
            call: format!("decode_attention<{warps}, {ahead}, {claims}>"),
            declarations: String::new(),
            resident_blocks: RESIDENT_WARPS / warps,
            launch: Launch {
                grid: [self.blocks_per_item(), items],
                threads: 32 * warps,
                cluster: 1,
                ..Launch::default()
            },
        })
    }

    fn prefill(&self) -> Source {
        let mut program = self.program(MOST_LANES);
        let operands = &self.kernel[self.anchor].operands;
        program.address("queries", operands[0]);
        let row_bytes = self.head * self.dtype.bytes();
        let units = self.bucket.tokens.div_ceil(self.work().prefill_tokens) * self.kv_heads;
        if self.target.sm != Some(90) {
            let (warps, shared_bytes) = (PREFILL_ROWS / 16, (4 * PAGE_TOKENS + PREFILL_ROWS) * row_bytes);
            let grid = [units.max(self.target.cores), 1];
            return program.finish(MainLoop {
                header: "attention_prefill_mma.cuh",
                call: format!("mma_prefill_attention<{warps}>"),
                declarations: String::new(),
                resident_blocks: 1,
                launch: Launch { grid, threads: 32 * warps, shared_bytes, cluster: 1, ..Launch::default() },
            });
        }
        let groups = PREFILL_ROWS / 64;
        let map = |cache: &Value| TensorMap {
            operand: cache.index(),
            rows: None,
            cols: self.head,
            box_rows: PAGE_TOKENS,
        };
        program.finish(MainLoop {
            header: "attention_prefill_wgmma.cuh",
            call: format!("wgmma_prefill_attention<{groups}, {WGMMA_KEYS}, {WGMMA_STAGES}, Scores, Weigh>"),
            declarations: wgmma::declare("Scores", Form::Shared, self.dtype, WGMMA_KEYS)
                + &wgmma::declare("Weigh", Form::RegistersByTransposed, self.dtype, self.head),
            resident_blocks: 1,
            launch: Launch {
                grid: [self.target.cores, 1],
                threads: 128 * (groups + 1),
                shared_bytes: (2 * WGMMA_STAGES * WGMMA_KEYS + PREFILL_ROWS) * row_bytes,
                cluster: 1,
                maps: operands[1..].iter().map(map).collect(),
                ..Launch::default()
            },
        })
    }

    fn program(&self, output_lanes: usize) -> Program<'a> {
        let mut program = Program::new(self.kernel);
        program.line(format!("using Element = {};", self.dtype));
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
