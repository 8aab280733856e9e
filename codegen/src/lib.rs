//! Turns a plan's fused groups into CUDA: generated row functions around the main loops in `ingot-kernels`.

mod all_gather;
mod assemble;
mod attention;
mod attention_kernel;
mod column;
mod cubins;
mod elf;
mod emit;
mod loops;
mod matmul;
pub mod nvrtc;
mod program;
mod route;
mod sampling;
mod tiled;
mod wgmma;

pub use assemble::{BEST, Chooser, Generated, generate, generate_with};
pub use attention::HEAD_SIZES;
pub use attention_kernel::{AttentionChooser, AttentionKernel, attention_kernels};
pub use cubins::{Builder, compile, compile_as};
pub use matmul::Matmul;
pub use matmul::tiling::{Engine, Tiling};
pub use nvrtc::Nvrtc;
pub use tiled::Tiled;
