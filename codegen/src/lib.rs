//! CUDA source generation and compilation for Ingot.

pub mod nvrtc;

pub use nvrtc::Nvrtc;
