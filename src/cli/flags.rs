//! Flags that several commands share.

use anyhow::Result;
use ingot::{Llm, ModelOptions, SamplingParams, ServiceOptions};

#[derive(clap::Args)]
pub struct LlmFlags {
    #[command(flatten, next_help_heading = None)]
    model: ModelOptions,
    #[command(flatten)]
    service: ServiceOptions,
}

impl LlmFlags {
    pub fn load(self) -> Result<Llm> {
        Llm::with_options(&self.model, self.service)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in a completion [default: 256 for a plain prompt; the rest of the context in a chat]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// 0 always takes the likeliest token [default: the model's, or 1]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the likeliest tokens that hold this much probability [default: the model's, or 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw from this many of the likeliest tokens [default: the model's, or all]
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
}

impl SamplingFlags {
    pub fn params(&self) -> SamplingParams {
        SamplingParams {
            max_tokens: self.max_tokens.map(|tokens| tokens as usize),
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k.map(i64::from),
            ..SamplingParams::default()
        }
    }
}
