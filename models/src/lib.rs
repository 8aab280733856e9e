//! Reads Hugging Face checkpoints, and traces the models that they describe.

mod config;
mod families;
mod json;
mod weights;

pub use config::{Activation, CONFIG_FILE, Config, Fields, Quantisation, Rope};
pub use families::{Attention, Family, Mixture, Scope};
pub use json::read_json;
pub use weights::{ENTRY_FILES, Packing, View, Weights, decode, weight_files};
