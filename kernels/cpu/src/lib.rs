//! Ingot's SIMD kernels.
