//! A fused group as a prologue, an anchor and an epilogue, each spread over the threads in turn.

use std::ops::Range;

use anyhow::{Result, ensure};
use ingot_cpu_kernels::attention::{Attention, SPAN_TOKENS};
use ingot_cpu_kernels::linear::{BLOCK_ROWS, padded_rows};
use ingot_cpu_kernels::{Buffer, Threads};
use ingot_ir::{Function, Op, Rows, Value};
use itertools::Itertools;

use super::memory::allocate;
use super::program::{Argument, Builder, Frame, Program, Register};

/// Rows that go through all three stages together, so that what they pass on is still in the cache.
const SLAB_ROWS: usize = 4 * BLOCK_ROWS;
const _: () = assert!(SLAB_ROWS.is_multiple_of(SPAN_TOKENS), "a span must lie within one slab");

/// Less work than about this many floats is not worth another thread.
const TASK_FLOATS: usize = 1 << 14;

pub struct Kernel {
    rows: Rows,
    anchor: Option<Anchor>,
    /// Recomputes whatever it shares with the prologue, which is cheap beside the anchor.
    epilogue: Program,
}

struct Anchor {
    prologue: Program,
    /// Where the prologue leaves the anchor's first operand.
    input: Register,
    main_loop: MainLoop,
    /// The floats from one row of the anchor's result to the next.
    stride: usize,
}

enum MainLoop {
    Linear { weight: Argument },
    Attention { keys: Argument, values: Argument, scale: f32, window: usize },
}

/// A slab of an anchor's input and result, in f32.
pub struct Staging {
    input: Buffer,
    output: Buffer,
}

impl Staging {
    pub fn new(kernels: &[Kernel], poison: bool) -> Result<Self> {
        let slab = |width: fn(&Anchor) -> usize| {
            let widest = kernels.iter().flat_map(|kernel| &kernel.anchor).map(width).max();
            allocate(SLAB_ROWS * widest.unwrap_or(0) * size_of::<f32>(), poison)
        };
        Ok(Self { input: slab(|anchor| anchor.input.len())?, output: slab(|anchor| anchor.stride)? })
    }
}

impl Kernel {
    pub fn new(function: &Function) -> Result<Self> {
        let anchors = function.values().filter(|&value| function[value].op.is_anchor()).collect_vec();
        ensure!(anchors.len() <= 1, "a kernel has more than one `linear` or `attention`");
        let anchor = anchors.first().map(|&anchor| Anchor::new(function, anchor)).transpose()?;

        let mut epilogue = Builder::new(function);
        let is_append = |value: Value| matches!(function[value].op, Op::Append { .. });
        let is_attended = |value: Value| function.users(value).any(|user| anchors.contains(&user));
        for append in function.values().filter(|&value| is_append(value) && !is_attended(value)) {
            epilogue.append(append)?;
        }
        for index in function.results.iter().positions(|&result| function[result].ty.rows != Rows::Cached) {
            epilogue.store_result(index)?;
        }

        let is_per_output = |&result: &Value| function[result].ty.rows == Rows::Outputs;
        let rows = if function.results.iter().any(is_per_output) { Rows::Outputs } else { Rows::Tokens };
        Ok(Self { rows, anchor, epilogue: epilogue.program })
    }

    /// The frame's call and step must have passed [`super::check`].
    pub fn run(&self, frame: Frame, staging: &mut Staging, threads: &mut Threads) {
        let rows = frame.batch.rows(self.rows);
        let stride = self.anchor.as_ref().map_or(0, |anchor| anchor.stride);
        for first in (0..rows).step_by(SLAB_ROWS) {
            let slab = first..rows.min(first + SLAB_ROWS);
            if let Some(anchor) = &self.anchor {
                anchor.run(frame, slab.clone(), staging, threads);
            }
            for_each_row(&self.epilogue, slab, threads, |row, registers| {
                let anchored = staging.output.get((row - first) * stride..(row - first + 1) * stride);
                // SAFETY: the frame is checked, and each row is run once.
                unsafe { self.epilogue.run(frame, row, anchored, registers) };
            });
        }
    }
}

impl Anchor {
    fn new(function: &Function, anchor: Value) -> Result<Self> {
        let node = &function[anchor];
        let mut prologue = Builder::new(function);
        let input = prologue.compute(node.operands[0])?;
        for &operand in node.operands.iter().unique() {
            if let Op::Append { .. } = function[operand].op {
                prologue.append(operand)?;
            }
        }
        let argument = |operand: usize| Argument::of(function, node.operands[operand]);
        let (main_loop, stride) = match node.op {
            Op::Attention { scale, window, .. } => {
                let window = window.map_or(usize::MAX, |window| window.get() as usize);
                let (keys, values) = (argument(1)?, argument(2)?);
                (MainLoop::Attention { keys, values, scale: scale.get(), window }, node.ty.cols)
            }
            _ => (MainLoop::Linear { weight: argument(1)? }, padded_rows(node.ty.cols)),
        };
        Ok(Self { prologue: prologue.program, input, main_loop, stride })
    }

    fn run(&self, frame: Frame, slab: Range<usize>, staging: &mut Staging, threads: &mut Threads) {
        let width = self.input.len();
        for_each_row(&self.prologue, slab.clone(), threads, |row, registers| {
            let start = (row - slab.start) * width;
            // SAFETY: the frame is checked, each row is run once, and each has its own row of the staging.
            let staged = unsafe {
                self.prologue.run(frame, row, &[], registers);
                staging.input.claim(start..start + width)
            };
            staged.copy_from_slice(&registers[self.input.clone()]);
        });

        let input = staging.input.get(0..slab.len() * width);
        match self.main_loop {
            MainLoop::Linear { weight } => {
                frame.weight(weight).matrix.multiply(input, &mut staging.output, threads);
            }
            MainLoop::Attention { keys, values, scale, window } => {
                let (keys, values, spans) = (frame.cache(keys), frame.cache(values), &frame.batch.spans);
                let attention = Attention {
                    layout: keys.layout,
                    keys: &keys.pages,
                    values: &values.pages,
                    page_table: &frame.batch.page_table,
                    scale,
                    window,
                    query_heads: width / keys.layout.head_size,
                };
                let span_at = |row| spans.partition_point(|span| span.rows.start < row);
                attention.run(
                    &spans[span_at(slab.start)..span_at(slab.end)],
                    input,
                    &mut staging.output,
                    threads,
                );
            }
        }
    }
}

/// Calls `run` once for each row, with scratch for the program's registers.
fn for_each_row(
    program: &Program,
    rows: Range<usize>,
    threads: &mut Threads,
    run: impl Fn(usize, &mut [f32]) + Sync,
) {
    let share = TASK_FLOATS.div_ceil(program.floats.max(1));
    threads.run(rows.len().div_ceil(share), &|task, scratch| {
        for row in rows.clone().skip(task * share).take(share) {
            run(row, scratch.floats(program.floats));
        }
    });
}
