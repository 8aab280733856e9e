//! Runs a compiled plan: tokens in, tokens out.

pub mod step;
