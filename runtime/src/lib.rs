//! Runs a compiled plan: tokens in, tokens out.

pub mod artifact;
pub mod bench;
pub mod cpu;
pub mod cuda;
pub mod engine;
pub mod inspect;
pub mod ranks;
pub mod request;
pub mod scheduler;
pub mod speculation;
pub mod step;
