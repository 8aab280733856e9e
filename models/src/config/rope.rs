//! Rotary position embeddings, as transformers 4 and 5 spell them.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::fields::Fields;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rope {
    pub theta: f32,
    pub scaling: Option<Llama3Scaling>,
}

/// Slows the rotations that are long next to the context of pre-training.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Llama3Scaling {
    pub factor: f32,
    pub low_freq_factor: f32,
    pub high_freq_factor: f32,
    pub original_context: f32,
}

impl Rope {
    pub(super) fn parse(config: &Fields) -> Result<Self> {
        let outer = |key| config.get::<Value>(key);
        let inherited = json!({
            "rope_theta": outer("rope_theta")?,
            "partial_rotary_factor": outer("partial_rotary_factor")?,
            "original_max_position_embeddings": outer("max_position_embeddings")?,
        });
        let rope: Fields = config.first(&["rope_scaling", "rope_parameters"])?.unwrap_or_default();
        let rope = rope.with_defaults(&inherited);
        rope.only("partial_rotary_factor", 1.0)?;
        config.only("rope_interleaved", false)?;

        let scaling = match rope.first::<String>(&["rope_type", "type"])?.as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3Scaling::parse(&rope)?),
            Some(other) => bail!("RoPE type `{other}` is not supported; the types are default and llama3"),
        };
        Ok(Self { theta: rope.positive("rope_theta")?, scaling })
    }

    /// Radians a position for each pair of a head's columns, rounded at the same steps as in transformers.
    pub fn frequencies(self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_dim as f32;
            let plain = 1.0 / f64::from(self.theta).powf(exponent.into()) as f32;
            self.scaling.map_or(plain, |scaling| scaling.apply(plain))
        };
        (0..head_dim / 2).map(frequency).collect()
    }
}

impl Llama3Scaling {
    fn parse(rope: &Fields) -> Result<Self> {
        let (low_freq_factor, high_freq_factor) =
            (rope.positive("low_freq_factor")?, rope.positive("high_freq_factor")?);
        ensure!(low_freq_factor <= high_freq_factor, "`low_freq_factor` exceeds `high_freq_factor`");
        let original_context = rope.positive("original_max_position_embeddings")?;
        Ok(Self { factor: rope.positive("factor")?, low_freq_factor, high_freq_factor, original_context })
    }

    fn apply(self, frequency: f32) -> f32 {
        let turns = self.original_context / (TAU / frequency);
        if turns >= self.high_freq_factor {
            return frequency;
        }
        let kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).max(0.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}
