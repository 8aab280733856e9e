//! Ingot's hand-written CUDA kernels.
