//! Turns a plan's fused groups into CUDA: generated row functions around the main loops in `ingot-kernels`.

mod assemble;
mod attention;
mod column;
mod emit;
mod loops;
mod matmul;
pub mod nvrtc;
mod program;
mod sampling;
mod wgmma;

pub use assemble::{Chooser, Generated, compile, compile_as, compile_source, generate};
pub use matmul::Matmul;
pub use matmul::tiling::{Engine, Tiling};
pub use nvrtc::Nvrtc;
