//! Ingot compiles a Hugging Face language model into a small artifact, and runs it on a GPU or a CPU.
//!
//! [`Llm`] generates text. Beneath it, [`compile()`] builds an artifact, and [`load()`] turns a model or an
//! artifact into an executor.

mod cache;
mod compile;
mod device;
mod estimate;
pub mod explain;
mod llm;
mod load;
pub mod names;
mod options;
mod parallel;
mod settings;
mod source;
mod speculation;
mod timing;
pub mod traffic;
pub mod tune;
pub mod verify;

pub use ingot_codegen as codegen;
pub use ingot_ir as ir;
pub use ingot_models as models;
pub use ingot_passes as passes;
pub use ingot_runtime as runtime;
pub use ingot_server as server;

pub use cache::compile_cache;
pub use compile::{BUILD, Compilation, compile};
pub use ingot_runtime::artifact::cache_dir;
pub use ingot_server::{Completion, Conversation, Message, Prompt, SamplingParams, ServiceOptions};
pub use llm::Llm;
pub use load::{Loaded, load};
pub use options::{CacheType, CompileOptions, Device, LoadFormat, ModelOptions, Precision, parse_size};
pub use source::download;
pub use speculation::SpeculativeConfig;
