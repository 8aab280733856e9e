//! The weights, the arena and the KV pool.

use anyhow::{Result, ensure};
use ingot_cpu_kernels::attention::{Cache, Role};
use ingot_cpu_kernels::linear::{PackedMatrix, Packing};
use ingot_cpu_kernels::{Buffer, InstructionSet};
use ingot_ir::plan::{PAGE_TOKENS, Place, Recipe};
use ingot_ir::{Plan, Type};
use ingot_models::Weights;
use rayon::prelude::*;
use sysinfo::System;

use super::frame::Argument;
use crate::step::PoolOptions;

/// The default pool, unless one sequence needs more.
const POOL_BYTES: usize = 4 << 30;

/// Poison touches every page, so it gets a smaller default.
const POISONED_POOL_BYTES: usize = 64 << 20;

pub struct Memory {
    pub weights: Vec<Weight>,
    pub arena: Buffer,
    pub caches: Vec<Cache>,
}

pub struct Weight {
    pub matrix: PackedMatrix,
    /// Unpacked, because a vector such as a norm's weight is read for every token.
    pub first_row: Vec<f32>,
}

impl Memory {
    pub fn new(plan: &Plan, weights: &Weights, pages: usize, poison: bool) -> Result<Self> {
        let caches: Vec<_> = plan.caches.iter().copied().zip(cache_roles(plan)?).collect();
        let sizes: Vec<usize> = plan.weights.iter().map(|recipe| packing(recipe.ty).bytes()).collect();
        let recipes = plan.weights.par_iter().zip(Buffer::several(&sizes)?);
        Ok(Self {
            arena: Buffer::new(plan.arena_bytes, poison)?,
            caches: Cache::pool(InstructionSet::best(), &caches, pages, poison)?,
            weights: recipes.map(|(recipe, buffer)| load(recipe, weights, buffer)).collect::<Result<_>>()?,
        })
    }

    /// A row of the f32 matrix at this arena offset.
    pub fn floats(&self, offset: usize, row: usize, cols: usize) -> &[f32] {
        let start = offset / size_of::<f32>() + row * cols;
        self.arena.get(start..start + cols)
    }
}

pub fn packing(weight: Type) -> Packing {
    Packing::new(InstructionSet::best(), weight.dtype, weight.fixed_rows().unwrap_or(1), weight.cols)
}

fn load(recipe: &Recipe, weights: &Weights, buffer: Buffer) -> Result<Weight> {
    let matrix =
        PackedMatrix::new(packing(recipe.ty), buffer, &|rows, into| weights.read(recipe, rows, into))?;
    let mut first_row = vec![0.0; recipe.ty.cols];
    matrix.read_row(0, 0, &mut first_row);
    Ok(Weight { matrix, first_row })
}

/// What attention reads each cache as, which decides how its pages are laid out.
fn cache_roles(plan: &Plan) -> Result<Vec<Role>> {
    let mut roles = vec![None; plan.caches.len()];
    for call in plan.schedules.iter().flat_map(|schedule| &schedule.calls) {
        let kernel = &plan.kernels[call.kernel];
        let Some(attention) = kernel.attention() else { continue };
        for (&operand, role) in kernel[attention].operands[1..].iter().zip([Role::Keys, Role::Values]) {
            if let Place::Cache(index) = call.arguments[Argument::of(kernel, operand)?.index] {
                ensure!(
                    *roles[index].get_or_insert(role) == role,
                    "cache {index} holds both keys and values"
                );
            }
        }
    }
    Ok(roles.into_iter().map(|role| role.unwrap_or(Role::Values)).collect())
}

/// What this process could still take, as far as the system tells.
pub fn available_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    // A container's usage includes file pages that it would give up, so only what is resident counts.
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let known = container.into_iter().chain([system.available_memory()]).filter(|&bytes| bytes > 0);
    known.min().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

/// Sizes the KV pool. Pages cost nothing until they are used, but all of them must fit.
pub fn pool_pages(plan: &Plan, options: PoolOptions, available: usize) -> Result<usize> {
    /// Bounds the scheduler's bookkeeping for a model whose pages are tiny.
    const MAX_DEFAULT_PAGES: usize = 1 << 16;

    let (fixed, page) = (plan.weight_bytes().saturating_add(plan.arena_bytes), plan.page_bytes().max(1));
    let room = available.saturating_sub(fixed) / page;
    let pages = match options.bytes {
        Some(bytes) => {
            ensure!(bytes >= page, "a KV cache of {bytes} bytes is smaller than one page, of {page} bytes");
            bytes / page
        }
        None => {
            let usual = if options.poison { POISONED_POOL_BYTES } else { POOL_BYTES } / page;
            let one_sequence = options.context.div_ceil(PAGE_TOKENS).min(room - room / 8);
            usual.min(MAX_DEFAULT_PAGES).min(room / 2).max(one_sequence).max(1)
        }
    };
    ensure!(
        pages <= room,
        "not enough memory: the model needs {} MiB and its KV cache {} MiB, but {} MiB are available",
        fixed.div_ceil(1 << 20),
        (pages * page).div_ceil(1 << 20),
        available >> 20
    );
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use ingot_ir::DType;
    use ingot_ir::plan::CacheLayout;

    use super::*;

    const GIB: usize = 1 << 30;

    /// For a model of 1 GiB, whose pages take 1 MiB.
    fn pages(context: usize, bytes: Option<usize>, available: usize) -> Result<usize> {
        let caches = vec![CacheLayout { dtype: DType::BF16, heads: 64, head_size: 128 }];
        let plan = Plan { caches, arena_bytes: GIB, ..Plan::default() };
        let options = PoolOptions { context, bytes, gpu_memory_utilization: 0.9, poison: false };
        pool_pages(&plan, options, available)
    }

    #[test]
    fn the_default_pool_follows_the_context_and_the_memory() {
        assert_eq!(pages(8192, None, 64 * GIB).unwrap(), 4096);
        assert_eq!(pages(8192, None, 3 * GIB).unwrap(), 1024);
        assert_eq!(pages(1 << 20, None, 64 * GIB).unwrap(), 16384);
        assert_eq!(pages(1 << 20, None, 9 * GIB).unwrap(), 7168);
    }

    #[test]
    fn a_pool_that_cannot_work_is_refused() {
        let message = |bytes, available| pages(8192, bytes, available).unwrap_err().to_string();
        assert!(message(None, GIB / 2).starts_with("not enough memory"));
        assert!(message(Some(usize::MAX), 64 * GIB).starts_with("not enough memory"));
        assert!(message(Some(100), 64 * GIB).contains("smaller than one page"));
    }
}
