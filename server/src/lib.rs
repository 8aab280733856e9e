//! Ingot's text handling and OpenAI-compatible HTTP server.
//!
//! A [`Service`] wraps an executor, and turns prompts into a [`Generation`] of text. The `api` module reads
//! requests' JSON and writes their [`Reply`], and a [`Server`] carries both over HTTP.

mod api;
mod conversation;
mod error;
mod generation;
mod grammar;
mod http;
pub mod limits;
mod metrics;
mod options;
mod prompt;
mod sampling;
mod service;
mod text;

pub use api::{Reply, Route};
pub use conversation::{Conversation, Message};
pub use error::{Error, ErrorKind};
pub use generation::{Completion, FinishReason, Generation, Usage};
pub use grammar::OutputFormat;
pub use http::{HttpOptions, Server};
pub use metrics::{Metrics, StepTokens};
pub use options::{ReasoningFormat, SchedulingPolicy, ServiceOptions, ToolFormat};
pub use prompt::Prompt;
pub use sampling::SamplingParams;
pub use service::Service;
pub use text::ModelText;
// For the fuzzer.
#[doc(hidden)]
pub use text::ToolCallSplitter;
