//! Ingot's hand-written CUDA kernels, as the headers that generated sources include.

pub mod speculation;
pub mod step;

macro_rules! headers {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../cuda/", $name)))),*] };
}

/// Each header's name and text.
pub const HEADERS: &[(&str, &str)] = headers![
    "all_gather.cuh",
    "attention.cuh",
    "attention_decode.cuh",
    "attention_merge.cuh",
    "attention_prefill.cuh",
    "attention_prefill_mma.cuh",
    "attention_prefill_wgmma.cuh",
    "attention_supply.cuh",
    "attention_warpgroup.cuh",
    "cache_prefetch.cuh",
    "codes.cuh",
    "epilogue.cuh",
    "experts.cuh",
    "hopper.cuh",
    "matmul_mma.cuh",
    "matmul_narrow.cuh",
    "matmul_persistent.cuh",
    "matmul_products.cuh",
    "matmul_queue.cuh",
    "matmul_ring.cuh",
    "matmul_wgmma.cuh",
    "ptx.cuh",
    "route.cuh",
    "row_tiles.cuh",
    "rows.cuh",
    "sampling.cuh",
    "speculation.cuh",
    "step.cuh",
    "values.cuh",
];
