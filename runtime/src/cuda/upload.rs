//! Copies weights to the GPU through many small pinned buffers at once.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use ingot_ir::plan::Recipe;
use ingot_models::Weights;

use super::Gpu;
use super::driver::{DeviceMemory, PinnedMemory};

/// Pinning is slow, and a buffer this small is still in the host's cache when the GPU reads it.
const PIECE_BYTES: usize = 2 << 20;
const MOST_THREADS: usize = 16;

/// Fills `memory` with each recipe's matrix at its offset.
pub fn upload(
    gpu: &Gpu,
    weights: &Weights,
    recipes: &[Recipe],
    offsets: &[usize],
    memory: &DeviceMemory,
) -> Result<()> {
    let buffer_bytes = recipes.iter().map(|recipe| recipe.ty.row_bytes()).fold(PIECE_BYTES, usize::max);
    let pieces = recipes.iter().zip(offsets).flat_map(|(recipe, &offset)| {
        let (rows, row_bytes) = (recipe.ty.fixed_rows().unwrap_or(0), recipe.ty.row_bytes());
        let step = buffer_bytes / row_bytes;
        (0..rows).step_by(step).map(move |row| (recipe, row..rows.min(row + step), offset + row * row_bytes))
    });
    let threads = std::thread::available_parallelism()?.get().min(MOST_THREADS).min(pieces.clone().count());
    let pieces = Mutex::new(pieces);
    let next_piece = || -> Option<(&Recipe, Range<usize>, usize)> { pieces.lock().ok()?.next() };

    let work = || {
        let (stream, mut buffer) =
            (gpu.context.new_stream()?, PinnedMemory::new(&gpu.context, buffer_bytes)?);
        while let Some((recipe, rows, offset)) = next_piece() {
            let bytes = rows.len() * recipe.ty.row_bytes();
            weights.read(recipe, rows, &mut buffer.bytes_mut()[..bytes])?;
            memory.upload(offset, &buffer, bytes, &stream)?;
            stream.synchronize()?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
