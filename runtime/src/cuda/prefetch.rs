//! Shares out the prefetching of each attention's caches among the matmuls before it. See cache_prefetch.cuh.

use bytemuck::Zeroable;
use ingot_ir::launch::ScheduleCode;
use ingot_ir::plan::{Call, Place, Schedule};
use ingot_ir::{Op, Phase, Plan};
use ingot_kernels::step::{BLOCK_PIECES, PIECE_BYTES, PREFETCHING_BLOCKS, Upcoming};
use itertools::Itertools;

use super::residents::Residents;

/// One for each of a step's launches.
pub fn upcoming(
    plan: &Plan,
    schedule: &Schedule,
    code: &ScheduleCode,
    residents: &Residents,
) -> Vec<Upcoming> {
    let attention = |call: &Call| {
        let kernel = &plan.kernels[call.kernel];
        Some(&kernel[kernel.attention()?].op)
    };
    // A prefill is not bound by memory, and a window leaves most pages unread.
    let caches = |call: &Call| {
        let pays = schedule.bucket.phase == Phase::Decode
            && matches!(attention(call)?, Op::Attention { window: None, .. });
        let cache = |place: &Place| if let Place::Cache(index) = *place { Some(index) } else { None };
        call.arguments.iter().filter_map(cache).collect_tuple().filter(|_| pays)
    };

    let launches = code.launches(schedule).collect_vec();
    let mut all = Vec::new();
    for run in launches.split_inclusive(|(_, call)| call.and_then(attention).is_some()) {
        let pieces = run.iter().map(|(launch, _)| {
            if launch.prefetches { launch.grid[0].min(PREFETCHING_BLOCKS) * BLOCK_PIECES } else { 0 }
        });
        let mut next = run[run.len() - 1].1.and_then(caches).map_or(Upcoming::zeroed(), |(keys, values)| {
            let page_bytes = plan.caches[keys].page_bytes();
            Upcoming {
                keys: residents.cache(keys),
                values: residents.cache(values),
                page_bytes: page_bytes as u64,
                wanted_pages: pieces.clone().sum::<usize>().div_ceil(2 * (page_bytes / PIECE_BYTES)) as u32,
                first_piece: 0,
            }
        });
        for count in pieces {
            all.push(next);
            next.first_piece += count as u32;
        }
    }
    all
}
