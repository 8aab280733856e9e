//! Ingot's compiler passes, from a traced module to a plan. docs/architecture.md says how they fit together.

mod buckets;
mod canonicalise;
mod fuse;
mod lower;
mod memory;
mod merge;
mod pipeline;
mod plain;
mod prune;
mod rewrite;
mod rule;
mod shard;
mod specialise;
mod variant;

pub use buckets::default_buckets;
pub use pipeline::{Optimised, Options, Pass, Watcher, compile, compile_noting, compile_without, lower};
pub use rewrite::Form;
pub use rule::{Fired, Rule};
pub use shard::shard;
pub use variant::Variant;
