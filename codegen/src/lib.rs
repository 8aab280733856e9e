//! CUDA source generation and compilation for Ingot.
