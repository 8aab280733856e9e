//! The scheduler and the engine, against a mock model.

mod engine;
mod mock;
mod scheduler;
mod simulation;
