//! Reads Hugging Face checkpoints, and traces the models that they describe.

mod json;
mod weights;

pub use json::read_json;
pub use weights::{INDEX_FILE, Weights, weight_files};
