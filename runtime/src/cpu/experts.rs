//! Shares out an `experts` among the threads. A task takes some columns of one expert, for some of its slots.

use anyhow::Result;
use bytemuck::cast_slice_mut;
use ingot_cpu_kernels::linear::TILE_ROWS;
use ingot_cpu_kernels::{Buffer, Strided, Threads, convert};
use ingot_ir::fused::Routing;
use ingot_ir::{Function, Value};
use itertools::{Itertools, iproduct};

use super::factor::Factor;
use super::frame::Frame;

const TASK_SLOTS: usize = 8 * TILE_ROWS;
const TASK_COLS: usize = 256;

pub struct Experts {
    routing: Routing,
    weight: Factor,
    /// The columns of the input and of the result.
    input_cols: usize,
    cols: usize,
}

impl Experts {
    pub fn new(function: &Function, experts: Value, routing: Routing) -> Result<Self> {
        let node = &function[experts];
        let weight = Factor::new(function, node.operands[1])?;
        Ok(Self { routing, weight, input_cols: function[node.operands[0]].ty.cols, cols: node.ty.cols })
    }

    /// Writes a dense row of f32 for each of the `rows` of `x` and `routes`.
    pub fn run(
        &self,
        frame: Frame,
        rows: usize,
        [x, routes]: [Strided; 2],
        out: &mut Buffer,
        threads: &mut Threads,
    ) {
        let (Routing { experts, slots, width, .. }, packing, depth) =
            (self.routing, self.weight.packing, self.weight.depth());
        let expert =
            |&(row, slot): &(usize, usize)| (routes.get(row, 0..slots)[slot] as usize).min(experts - 1);
        let sorted = iproduct!(0..rows, 0..slots).sorted_by_key(expert).collect_vec();
        let bands = sorted.chunk_by(|a, b| expert(a) == expert(b)).flat_map(|all| all.chunks(TASK_SLOTS));
        let tasks =
            iproduct!(bands, 0..self.cols / (slots * width), (0..width).step_by(TASK_COLS)).collect_vec();

        threads.run(tasks.len(), &|task, scratch| {
            let (band, stack, first) = tasks[task];
            let (dtype, stride) = (packing.input_type(), packing.input_cols());
            let gathered = scratch.registers.take(band.len() * stride);
            gathered.fill(0.0);
            for (&(row, slot), into) in band.iter().zip(gathered.chunks_exact_mut(stride)) {
                let start = slot * depth % self.input_cols;
                convert::narrow(
                    dtype,
                    x.get(row, start..start + depth),
                    &mut cast_slice_mut(into)[..depth * dtype.bytes()],
                );
            }

            let (start, count) =
                ((stack * experts + expert(&band[0])) * width + first, TASK_COLS.min(width - first));
            let sums = scratch.sums.take(band.len() * packing.whole_panels(start..start + count).len());
            let product =
                self.weight.multiply(frame, Strided { floats: gathered, stride }, start..start + count, sums);
            for (index, &(row, slot)) in band.iter().enumerate() {
                let at = row * self.cols + (stack * slots + slot) * width + first;
                // SAFETY: `out` is borrowed exclusively, and no other task has these columns of this slot.
                unsafe { out.claim(at..at + count) }.copy_from_slice(product.get(index, 0..count));
            }
        });
    }
}
