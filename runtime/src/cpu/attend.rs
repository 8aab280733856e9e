//! Runs an `attention`, between a prologue and epilogues over whole rows.

use anyhow::Result;
use ingot_cpu_kernels::attention::{Attention, SPAN_TOKENS};
use ingot_cpu_kernels::{Buffer, Strided, Threads};
use ingot_ir::{DType, Value};

use super::frame::{Argument, Frame};
use super::program::{Fusion, Program};
use super::staging::{Layout, Slot};

/// The most rows that go through the three stages together, which bounds the memory between them. No span
/// crosses a multiple of it.
const SLAB_ROWS: usize = 32 * SPAN_TOKENS;

pub struct Attend {
    prologue: Program,
    epilogues: Vec<Program>,
    staged: Layout,
    queries: Slot,
    width: usize,
    keys: Argument,
    values: Argument,
    scale: f32,
    window: usize,
}

impl Attend {
    pub fn new(fusion: &Fusion, attention: Value, scale: f32, window: usize) -> Result<Self> {
        let node = &fusion.function[attention];
        let argument = |operand: usize| Argument::of(fusion.function, node.operands[operand]);
        let (width, mut staged) = (node.ty.cols, Layout::default());
        let queries = staged.slot(node.operands[0], DType::F32, width);
        let (epilogues, keys, values) = (fusion.epilogues(&mut staged)?, argument(1)?, argument(2)?);
        Ok(Self {
            prologue: fusion.staging(&staged)?,
            epilogues,
            staged,
            queries,
            width,
            keys,
            values,
            scale,
            window,
        })
    }

    /// The size of each of the two buffers.
    pub fn staged_bytes(&self) -> usize {
        self.staged.bytes(SLAB_ROWS)
    }

    pub fn run(&self, frame: Frame, rows: usize, [input, output]: &mut [Buffer; 2], threads: &mut Threads) {
        let (keys, spans) = (frame.cache(self.keys), &frame.batch.spans);
        for first_row in (0..rows).step_by(SLAB_ROWS) {
            let slab = self.staged.slab(first_row..rows.min(first_row + SLAB_ROWS), input);
            self.prologue.run_rows(frame, &slab, None, threads);

            let attention = Attention {
                queries: slab.matrix(self.queries),
                first_row,
                query_heads: self.width / keys.layout.head_size,
                keys,
                values: frame.cache(self.values),
                page_table: &frame.batch.page_table,
                scale: self.scale,
                window: self.window,
            };
            let span_at = |row| spans.partition_point(|span| span.rows.start < row);
            attention.run(&spans[span_at(slab.rows.start)..span_at(slab.rows.end)], output, threads);

            let attended =
                Strided { floats: output.get(0..slab.rows.len() * self.width), stride: self.width };
            for epilogue in &self.epilogues {
                epilogue.run_rows(frame, &slab, Some(attended), threads);
            }
        }
    }
}
