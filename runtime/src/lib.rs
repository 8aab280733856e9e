//! Runs a compiled plan: tokens in, tokens out.

pub mod artifact;
pub mod cpu;
pub mod step;
