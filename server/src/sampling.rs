//! What a caller chooses about a completion, and the checks on it.

use std::collections::BTreeMap;

use ingot_runtime::request::{Penalties, Request};
use ingot_runtime::step::Draw;
use serde::{Deserialize, Deserializer};

use crate::OutputFormat;
use crate::error::{Result, require};
use crate::limits::{LABEL_BYTES, LISTED_TOKENS, PHRASE_BYTES, PHRASES};
use crate::text::{ModelText, Tokenizer};

/// Below this, dividing by the temperature could overflow, and the draw is greedy in all but name.
const GREEDY_BELOW: f32 = 1e-5;

/// A repetition penalty beyond this, or its reciprocal, could overflow a logit and would change no draw.
const STRONGEST_PENALTY: f32 = 1e20;

/// The fields have the names and meanings of vLLM's. An absent sampling value takes the model's default, or
/// else the neutral one.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SamplingParams {
    /// How many completions to draw for each prompt.
    pub n: Option<usize>,
    /// Defaults to the rest of the context.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub seed: Option<i64>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub allowed_token_ids: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
    #[serde(deserialize_with = "one_or_many")]
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub include_stop_str_in_output: bool,
    /// Defaults to true.
    pub skip_special_tokens: Option<bool>,
    /// Keeps only this many of the prompt's last tokens, or with -1 as many as fit.
    pub truncate_prompt_tokens: Option<i64>,
    /// Reports each generated token's logprob, with this many alternatives.
    #[serde(skip)]
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    #[serde(skip)]
    pub format: Option<OutputFormat>,
    pub priority: i64,
    pub cache_salt: Option<String>,
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Strings::deserialize(deserializer)? {
        Strings::One(string) => vec![string],
        Strings::Many(strings) => strings,
    })
}

impl SamplingParams {
    /// All of a request that does not depend on its prompt, seed or grammar.
    pub(crate) fn to_request(&self, model: &ModelText) -> Result<Request> {
        self.check_lists()?;
        // A grammar that has been satisfied allows nothing else.
        let stops_at_eos = !self.ignore_eos || self.format.is_some();
        let eos = if stops_at_eos { model.eos.as_slice() } else { &[] };
        Ok(Request {
            min_tokens: self.min_tokens,
            stop_tokens: [eos, &self.stop_token_ids].concat(),
            draw: self.draw(model)?,
            penalties: self.penalties(model)?,
            logit_bias: self
                .logit_bias
                .iter()
                .map(|(&token, bias)| (token, bias.clamp(-100.0, 100.0)))
                .collect(),
            allowed_tokens: self.allowed_token_ids.clone(),
            bad_words: self.bad_word_tokens(&model.tokenizer)?,
            logprobs: self.logprobs,
            prompt_logprobs: self.prompt_logprobs,
            priority: self.priority,
            cache_salt: self.cache_salt.as_deref().map(Into::into),
            ..Request::default()
        })
    }

    fn check_lists(&self) -> Result<()> {
        for (param, phrases) in [("stop", &self.stop), ("bad_words", &self.bad_words)] {
            require!(phrases.len() <= PHRASES, param, "may hold at most {PHRASES} strings");
            let fit = phrases.iter().all(|phrase| (1..=PHRASE_BYTES).contains(&phrase.len()));
            require!(fit, param, "must hold strings of 1 to {PHRASE_BYTES} bytes");
        }
        for (param, length) in
            [("stop_token_ids", self.stop_token_ids.len()), ("logit_bias", self.logit_bias.len())]
        {
            require!(length <= LISTED_TOKENS, param, "may hold at most {LISTED_TOKENS} tokens");
        }
        require!(self.logit_bias.values().all(|bias| !bias.is_nan()), "logit_bias", "must hold numbers");
        require!(
            self.allowed_token_ids.as_ref().is_none_or(|ids| !ids.is_empty()),
            "allowed_token_ids",
            "is empty"
        );
        let salt_bytes = self.cache_salt.as_ref().map_or(0, String::len);
        require!(salt_bytes <= LABEL_BYTES, "cache_salt", "may be at most {LABEL_BYTES} bytes long");
        Ok(())
    }

    fn draw(&self, ModelText { defaults, .. }: &ModelText) -> Result<Draw> {
        let temperature = self.temperature.or(defaults.temperature).unwrap_or(1.0);
        require!((0.0..=2.0).contains(&temperature), "temperature", "must be in [0, 2], not {temperature}");
        let top_p = self.top_p.or(defaults.top_p).unwrap_or(1.0);
        require!(top_p > 0.0 && top_p <= 1.0, "top_p", "must be in (0, 1], not {top_p}");
        let top_k = self.top_k.or(defaults.top_k).unwrap_or(0);
        require!(top_k >= -1, "top_k", "must be positive, or 0 or -1 to keep every token, not {top_k}");
        let min_p = self.min_p.or(defaults.min_p).unwrap_or(0.0);
        require!((0.0..=1.0).contains(&min_p), "min_p", "must be in [0, 1], not {min_p}");
        if temperature < GREEDY_BELOW {
            return Ok(Draw::default());
        }
        Ok(Draw { temperature, top_k: top_k.try_into().unwrap_or(0), top_p, min_p, key: 0 })
    }

    fn penalties(&self, ModelText { defaults, .. }: &ModelText) -> Result<Penalties> {
        let repetition = self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0);
        require!(
            repetition > 0.0 && repetition.is_finite(),
            "repetition_penalty",
            "must be positive, not {repetition}"
        );
        let presence = self.presence_penalty.or(defaults.presence_penalty).unwrap_or(0.0);
        let frequency = self.frequency_penalty.or(defaults.frequency_penalty).unwrap_or(0.0);
        for (param, penalty) in [("presence_penalty", presence), ("frequency_penalty", frequency)] {
            require!((-2.0..=2.0).contains(&penalty), param, "must be in [-2, 2], not {penalty}");
        }
        let repetition = repetition.clamp(STRONGEST_PENALTY.recip(), STRONGEST_PENALTY);
        Ok(Penalties { repetition, presence, frequency })
    }

    /// A word has other tokens after a space than at the start of a line.
    fn bad_word_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
        let words = self.bad_words.iter().map(|word| word.trim_start());
        let spellings = words.flat_map(|word| [word.to_owned(), format!(" {word}")]);
        spellings.map(|spelling| tokenizer.encode(&spelling, false)).collect()
    }
}
