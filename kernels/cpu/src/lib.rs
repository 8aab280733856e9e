//! Ingot's CPU kernels, and the threads that run them.
//!
//! Each kernel is written once, and compiled for every [`InstructionSet`]. Sums are kept in f32, and no row's
//! result depends on the other rows of its batch.

pub mod attention;
mod buffer;
pub mod convert;
pub mod linear;
pub mod logits;
mod math;
mod panel;
pub mod row;
mod simd;
mod strided;
mod threads;

pub use buffer::Buffer;
pub use simd::InstructionSet;
use simd::vectorised;
pub use strided::Strided;
pub use threads::{Floats, Scratch, Threads};
