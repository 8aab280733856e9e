//! The call of a tiling's main loop, and the shared memory that it lays out.

use ingot_ir::launch::{Launch, TensorMap};
use ingot_ir::{Target, Value};

use super::tiling::{Engine, STEP_BYTES, Tiling};
use super::{Matmul, experts};
use crate::program::MainLoop;
use crate::wgmma::{self, Form};

impl Matmul<'_> {
    pub(super) fn main_loop(&self, tiling: &Tiling, target: &Target) -> MainLoop {
        let Tiling { engine, rows, cols, stages, resident_blocks, sharers } = *tiling;
        let most_row_tiles = self.experts.map(|experts| experts.most_tiles(rows));
        let mut launch = Launch {
            grid: [self.blocks_for(most_row_tiles.unwrap_or(self.row_tiles(tiling)), tiling), 1],
            threads: tiling.threads(),
            shared_bytes: self.shared_bytes(tiling),
            cluster: tiling.split() * sharers,
            ..Launch::default()
        };
        let mut declarations = String::new();
        let (header, call) = match engine {
            Engine::Queue { warps } => (
                "matmul_narrow.cuh",
                format!("narrow_matmul<WeightQueue<Program, {rows}, {cols}, {warps}, {stages}>>"),
            ),
            Engine::Mma { warp_rows, warp_cols } => {
                let product = format!("MmaProduct<Program, {rows}, {cols}, {warp_rows}, {warp_cols}>");
                ("matmul_mma.cuh", format!("mma_matmul<{product}, {stages}>"))
            }
            Engine::Wgmma { groups, .. } | Engine::Persistent { groups } => {
                let (product, form, width) = match self.widens() {
                    true => ("WideningProduct", Form::Registers, rows),
                    false if self.promotes() => ("PromotingProduct", Form::Shared, cols),
                    false => ("DirectProduct", Form::Shared, cols),
                };
                declarations = wgmma::declare("Multiply", form, self.dtype, width);
                launch.prefetches = self.experts.is_none();
                launch.maps = self.tensor_maps(tiling);
                let run = self.run(cols, sharers);
                let ring = format!(
                    "{product}<Program, {rows}, {cols}, {groups}, Multiply>, {run}, {stages}, {sharers}"
                );
                if let Engine::Wgmma { split, feeders, .. } = engine {
                    ("matmul_wgmma.cuh", format!("wgmma_matmul<{ring}, {split}, {feeders}>"))
                } else {
                    launch.grid[0] = target.cores / sharers * sharers;
                    ("matmul_persistent.cuh", format!("persistent_matmul<{ring}>"))
                }
            }
        };
        if self.experts.is_some() {
            declarations.insert_str(0, &format!("#include \"{}\"\n\n", experts::HEADER));
        }
        MainLoop { header, call, declarations, resident_blocks, launch }
    }

    /// Of the input and the weight.
    fn tensor_maps(&self, tiling: &Tiling) -> Vec<TensorMap> {
        let map = |operand: Value, rows, box_rows| {
            let in_words = |cols: usize| cols * self.kernel[operand].ty.dtype.bits() / 16;
            let (cols, box_cols) =
                (in_words(self.depth), in_words(self.step(tiling.engine)).min(STEP_BYTES / 2));
            TensorMap { operand: operand.index(), rows, cols, box_rows, box_cols }
        };
        vec![
            map(self.input, Some(self.rows), tiling.rows),
            map(self.weight.codes, self.weight.ty.fixed_rows(), self.run(tiling.cols, tiling.sharers)),
        ]
    }

    /// How many words a queueing block has for the factors of each weight row.
    pub(super) fn factor_spans(&self, warps: usize) -> usize {
        let depth = self.depth.next_multiple_of(warps * self.step(Engine::Queue { warps }));
        if self.weight.factors.is_empty() { 0 } else { depth / self.weight.span() }
    }

    pub(super) fn shared_bytes(&self, tiling: &Tiling) -> usize {
        let Tiling { engine, rows, cols, stages, .. } = *tiling;
        let (word, element_bytes) = (size_of::<f32>(), self.dtype.bytes());
        let ring = stages * self.stage_bytes(tiling);
        let staged_tile = |element_bytes| rows * (cols + 8) * element_bytes;
        let staged_input = if self.has_prologue() { rows * (self.depth + 32) * element_bytes } else { 0 };
        // wgmma reads 64 rows from the last stage, however few it has.
        let overrun = 64usize.saturating_sub(rows + cols) * STEP_BYTES;
        match engine {
            Engine::Queue { warps } => {
                let copied_input =
                    if self.has_prologue() { 0 } else { self.step(engine) * 9 / 8 * element_bytes };
                let stage = cols * STEP_BYTES + (rows * copied_input).next_multiple_of(STEP_BYTES);
                let spans = self.factor_spans(warps);
                warps * stages * stage + if spans == 0 { 0 } else { cols * (spans | 1) * word } + staged_input
            }
            Engine::Mma { .. } => ring.max(staged_tile(word)),
            Engine::Wgmma { .. } => (ring + overrun).max(staged_tile(word)),
            Engine::Persistent { .. } => ring + overrun.max(staged_tile(self.product.bytes())),
        }
    }
}
