//! The CUDA executor: each bucket's whole step is one captured graph.

mod driver;
mod executor;
mod footprint;
mod gpu;
mod graphs;
mod items;
mod lanes;
mod link;
mod nccl;
mod prefetch;
mod prefixes;
mod residents;
mod speculator;
mod staging;
mod upload;

pub use executor::{CudaExecutor, Role};
pub use footprint::Footprint;
pub use gpu::Gpu;
pub use graphs::LaunchOptions;
pub use link::Link;
pub use nccl::Nccl;
pub use speculator::CudaSpeculator;
