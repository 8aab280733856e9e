//! Views of a fused kernel.
