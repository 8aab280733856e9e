//! Reads Hugging Face checkpoints, and traces the models that they describe.

mod config;
mod families;
mod json;
mod weights;

pub use config::{CONFIG_FILE, Config, Llama3Scaling, Rope};
pub use families::Family;
pub use json::read_json;
pub use weights::{INDEX_FILE, Weights, weight_files};
