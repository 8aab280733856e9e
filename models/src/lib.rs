//! Checkpoint reading and model architectures for Ingot.
