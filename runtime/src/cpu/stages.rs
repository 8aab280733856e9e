//! Runs any anchor but a `linear`, between a prologue and epilogues over whole rows.

use anyhow::{Result, bail};
use ingot_cpu_kernels::attention::{Attention, SPAN_TOKENS};
use ingot_cpu_kernels::{Buffer, Strided, Threads};
use ingot_ir::op::route;
use ingot_ir::{DType, Op, Value};

use super::experts::Experts;
use super::frame::{Argument, Frame};
use super::program::{Fusion, Program};
use super::staging::{Layout, Slab, Slot};

/// The most rows that go through the three stages together, which bounds the memory between them. No span
/// crosses a multiple of it.
const SLAB_ROWS: usize = 32 * SPAN_TOKENS;

pub struct InStages {
    prologue: Program,
    main_loop: MainLoop,
    epilogues: Vec<Program>,
    staged: Layout,
    input: Slot,
    /// Of the anchor's result.
    width: usize,
}

enum MainLoop {
    Attention { keys: Argument, values: Argument, scale: f32, window: usize },
    Route { experts: usize, top: usize, normalise: bool },
    Experts { experts: Experts, routes: Slot },
}

impl InStages {
    pub fn new(fusion: &Fusion, anchor: Value) -> Result<Self> {
        let (function, mut staged) = (fusion.function, Layout::default());
        let node = &function[anchor];
        let mut stage = |value: Value| staged.slot(value, DType::F32, function[value].ty.cols);
        let input = stage(node.operands[0]);
        let main_loop = match (&node.op, function.routing(anchor)) {
            (&Op::Attention { scale, window, .. }, _) => MainLoop::Attention {
                keys: Argument::of(function, node.operands[1])?,
                values: Argument::of(function, node.operands[2])?,
                scale: scale.get(),
                window: window.map_or(usize::MAX, |window| window.get() as usize),
            },
            (&Op::Route { top, normalise }, _) => {
                MainLoop::Route { experts: function[node.operands[0]].ty.cols, top, normalise }
            }
            (_, Some(routing)) => MainLoop::Experts {
                experts: Experts::new(function, anchor, routing)?,
                routes: stage(routing.routes),
            },
            (op, None) => bail!("`{op}` has no main loop over whole rows"),
        };
        let epilogues = fusion.epilogues(&mut staged)?;
        Ok(Self {
            prologue: fusion.staging(&staged)?,
            main_loop,
            epilogues,
            staged,
            input,
            width: node.ty.cols,
        })
    }

    /// The size of each of the two buffers.
    pub fn staged_bytes(&self) -> usize {
        self.staged.bytes(SLAB_ROWS).max(SLAB_ROWS * self.width * size_of::<f32>())
    }

    pub fn run(&self, frame: Frame, rows: usize, [input, output]: &mut [Buffer; 2], threads: &mut Threads) {
        for first_row in (0..rows).step_by(SLAB_ROWS) {
            let slab = self.staged.slab(first_row..rows.min(first_row + SLAB_ROWS), input);
            self.prologue.run_rows(frame, &slab, None, threads);
            self.run_main_loop(frame, &slab, output, threads);
            let result = Strided { floats: output.get(0..slab.rows.len() * self.width), stride: self.width };
            for epilogue in &self.epilogues {
                epilogue.run_rows(frame, &slab, Some(result), threads);
            }
        }
    }

    fn run_main_loop(&self, frame: Frame, slab: &Slab, output: &mut Buffer, threads: &mut Threads) {
        let (input, rows) = (slab.matrix(self.input), slab.rows.len());
        match self.main_loop {
            MainLoop::Attention { keys, values, scale, window } => {
                let (keys, values, spans) = (frame.cache(keys), frame.cache(values), &frame.batch.spans);
                let attention = Attention {
                    queries: input,
                    first_row: slab.rows.start,
                    query_heads: self.width / keys.layout.head_size,
                    keys,
                    values,
                    page_table: &frame.batch.page_table,
                    scale,
                    window,
                };
                let span_at = |row| spans.partition_point(|span| span.rows.start < row);
                attention.run(&spans[span_at(slab.rows.start)..span_at(slab.rows.end)], output, threads);
            }
            MainLoop::Route { experts, top, normalise } => {
                for (row, routes) in
                    output.get_mut(0..rows * self.width).chunks_exact_mut(self.width).enumerate()
                {
                    routes.copy_from_slice(&route(input.get(row, 0..experts), top, normalise));
                }
            }
            MainLoop::Experts { ref experts, routes } => {
                experts.run(frame, rows, [input, slab.matrix(routes)], output, threads)
            }
        }
    }
}
