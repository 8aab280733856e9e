//! The `ingot` binary and the `Llm` facade, used as their users would, with a tiny random model.

mod chat;
mod commands;
mod completions;
mod harness;
mod invariance;
mod library;
mod operations;
mod refusals;
mod speculation;
mod structured;
