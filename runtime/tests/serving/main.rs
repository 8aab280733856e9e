//! The scheduler and the engine, against a mock model.

mod drafts;
mod engine;
mod mock;
mod scheduler;
mod simulation;
