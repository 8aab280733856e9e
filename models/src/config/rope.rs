//! Rotary position embeddings, as transformers 4 and 5 spell them.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};
use ingot_ir::Tracer;
use ingot_ir::trace::Rotation;
use serde::Serialize;
use serde_json::{Value, json};

use super::Fields;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const DEFAULT_THETA: f32 = 10000.0;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rope {
    /// Radians a position, for each pair of a head's columns that turns.
    pub frequencies: Vec<f32>,
    /// Scales the turned columns of both queries and keys.
    pub gain: f32,
    /// The context that YaRN stretches the model to.
    #[serde(skip)]
    stretched: usize,
    /// LongRoPE's other frequencies, for a sequence of more than this many tokens.
    pub long: Option<(u32, Vec<f32>)>,
}

impl Rope {
    pub fn rotation<'t>(&self, tracer: &'t Tracer) -> Rotation<'t> {
        let plain = match &self.long {
            None => tracer.rotation(&self.frequencies),
            Some((tokens, long)) => {
                let is_long = tracer.longer_than(*tokens);
                tracer.rotation_at(
                    (tracer.constant(1.0) - is_long) * tracer.table(&self.frequencies)
                        + is_long * tracer.table(long),
                )
            }
        };
        if self.gain == 1.0 {
            plain
        } else {
            Rotation { cos: plain.cos * self.gain, sin: plain.sin * self.gain }
        }
    }

    pub(super) fn parse(parameters: Fields, config: &Fields, head_dim: usize) -> Result<Self> {
        config.only("rope_interleaved", false)?;
        let outer = |key| config.get::<Value>(key);
        let mut parameters = parameters.with_defaults(&json!({
            "rope_theta": outer("rope_theta")?,
            "partial_rotary_factor": outer("partial_rotary_factor")?,
            "max_position_embeddings": outer("max_position_embeddings")?,
            ORIGINAL_CONTEXT: outer("max_position_embeddings")?,
        }));
        if let Some(original) = outer(ORIGINAL_CONTEXT)? {
            parameters.set(ORIGINAL_CONTEXT, original);
        }
        // Only a family that knows of them may nest parameters by the type of layer.
        ["full_attention", "sliding_attention"].into_iter().try_for_each(|key| parameters.refuse(key))?;

        let mut rope = Self::plain(&parameters, head_dim)?;
        match parameters.first::<String>(&["rope_type", "type"])?.as_deref() {
            None | Some("default") => {}
            Some("linear") => rope.slow(parameters.positive("factor")?, |_, _| 0.0),
            Some("llama3") => rope.scale_as_llama3(&parameters)?,
            Some("yarn") => rope.scale_as_yarn(&parameters)?,
            Some("longrope") => rope.scale_as_longrope(&parameters)?,
            Some(other) => bail!(
                "RoPE type `{other}` is not supported; the types are default, linear, llama3, yarn and longrope"
            ),
        }
        let long = rope.long.iter().flat_map(|(_, long)| long);
        let is_finite =
            rope.frequencies.iter().chain(long).chain([&rope.gain]).all(|value| value.is_finite());
        ensure!(is_finite, "the RoPE parameters give angles that are not finite");
        Ok(rope)
    }

    /// The most tokens in a sequence, for a config that declares this many.
    pub(super) fn context(&self, declared: usize) -> usize {
        declared.max(self.stretched)
    }

    /// Rounds at the same steps as transformers.
    fn plain(parameters: &Fields, head_dim: usize) -> Result<Self> {
        let theta = f64::from(parameters.positive_or("rope_theta", DEFAULT_THETA)?);
        let share: f64 = parameters.get("partial_rotary_factor")?.unwrap_or(1.0);
        let width = (head_dim as f64 * share) as usize;
        ensure!(
            (2..=head_dim).contains(&width) && width.is_multiple_of(2),
            "`partial_rotary_factor` is {share}, but must leave an even part of a head of {head_dim}"
        );
        let frequency = |pair: usize| 1.0 / theta.powf(((2 * pair) as f32 / width as f32).into()) as f32;
        Ok(Self { frequencies: (0..width / 2).map(frequency).collect(), gain: 1.0, stretched: 0, long: None })
    }

    /// Divides each frequency by `factor`, but for the share that `kept` gives for its pair and value.
    fn slow(&mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair, *frequency).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
    }

    /// Slows the rotations that are long next to the context of pre-training.
    fn scale_as_llama3(&mut self, parameters: &Fields) -> Result<()> {
        let (low, high) = (parameters.positive("low_freq_factor")?, parameters.positive("high_freq_factor")?);
        ensure!(low <= high, "`low_freq_factor` exceeds `high_freq_factor`");
        let original = parameters.positive(ORIGINAL_CONTEXT)?;
        self.slow(parameters.positive("factor")?, |_, frequency| {
            let turns = original / (TAU / frequency);
            if turns >= high { 1.0 } else { (turns - low) / (high - low) }
        });
        Ok(())
    }

    /// Like Llama 3's scaling, but blends by the number of the pair, and sharpens attention.
    fn scale_as_yarn(&mut self, parameters: &Fields) -> Result<()> {
        let (original, factor) = stretch(parameters)?;
        let (pairs, theta) =
            (self.frequencies.len() as f32, parameters.positive_or("rope_theta", DEFAULT_THETA)?);
        let pair_that_turns = |times: f32| pairs * (original / (times * TAU)).ln() / theta.ln();
        let mut first = pair_that_turns(parameters.positive_or("beta_fast", 32.0)?);
        let mut last = pair_that_turns(parameters.positive_or("beta_slow", 1.0)?);
        if parameters.get("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let ramp = if first == last { 0.001 } else { last - first };
        self.slow(factor, |pair, _| 1.0 - (pair as f32 - first) / ramp);

        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let implied = match (parameters.get("mscale")?, parameters.get("mscale_all_dim")?) {
            (Some(turned), Some(all)) if turned != 0.0 && all != 0.0 => gain(turned) / gain(all),
            _ => gain(1.0),
        };
        self.gain = parameters.positive_or("attention_factor", implied)?;
        self.stretched = (original * factor) as usize;
        Ok(())
    }

    fn scale_as_longrope(&mut self, parameters: &Fields) -> Result<()> {
        let (original, factor) = stretch(parameters)?;
        let slowed = |key| {
            let (factors, pairs) = (parameters.require::<Vec<f32>>(key)?, self.frequencies.len());
            ensure!(factors.len() == pairs, "`{key}` has {} numbers for {pairs} pairs", factors.len());
            Ok(self.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
        };
        (self.frequencies, self.long) =
            (slowed("short_factor")?, Some((original as u32, slowed("long_factor")?)));
        let implied = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        self.gain = parameters.positive_or("attention_factor", implied)?;

        Ok(())
    }
}

/// The context of pre-training, and how many times longer the model's is.
fn stretch(parameters: &Fields) -> Result<(f32, f32)> {
    let original = parameters.count(ORIGINAL_CONTEXT, usize::MAX)? as f32;
    let implied = parameters.positive("max_position_embeddings")? / original;
    Ok((original, parameters.positive_or("factor", implied)?))
}
