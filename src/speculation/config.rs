//! vLLM's `--speculative-config`.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use ingot_runtime::speculation::MAX_DRAFTS;
use serde::Deserialize;

/// vLLM's, when neither bound is given.
const LOOKUP_TOKENS: usize = 5;

/// Where drafts come from, and how many a sequence may bring to a step. It parses from vLLM's JSON.
///
/// ```
/// let mut options = ingot::ModelOptions::new("HuggingFaceTB/SmolLM2-360M-Instruct");
/// options.speculative_config = Some(r#"{"method": "ngram", "num_speculative_tokens": 8}"#.parse()?);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct SpeculativeConfig {
    pub(super) source: DraftSource,
    pub(super) most_drafts: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum DraftSource {
    Lookup(RangeInclusive<usize>),
    Model { name: String, revision: Option<String> },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
struct Keys {
    method: Option<String>,
    model: Option<String>,
    revision: Option<String>,
    num_speculative_tokens: Option<usize>,
    prompt_lookup_min: Option<usize>,
    prompt_lookup_max: Option<usize>,
}

impl FromStr for SpeculativeConfig {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        let keys: Keys = serde_json::from_str(json)?;
        let source = match (keys.method.as_deref(), keys.model.as_deref()) {
            (Some("ngram"), None) | (Some("ngram") | None, Some("ngram")) => keys.lookup()?,
            (Some("ngram"), Some(_)) => bail!("`model` does not go with the method `ngram`"),
            (Some("draft_model") | None, Some(name)) => keys.draft_model(name)?,
            (Some("draft_model") | None, None) => bail!("it needs a `model`, or the `method` ngram"),
            (Some(other), _) => bail!("the method `{other}` is not supported; use ngram or draft_model"),
        };
        let most_drafts = keys.num_speculative_tokens.context("it needs `num_speculative_tokens`")?;
        ensure!(
            (1..=MAX_DRAFTS).contains(&most_drafts),
            "`num_speculative_tokens` is {most_drafts}, but must be from 1 to {MAX_DRAFTS}"
        );
        Ok(Self { source, most_drafts })
    }
}

impl Keys {
    fn lookup(&self) -> Result<DraftSource> {
        ensure!(self.revision.is_none(), "`revision` goes with a draft model");
        let shortest = self.prompt_lookup_min.or(self.prompt_lookup_max).unwrap_or(LOOKUP_TOKENS);
        let longest = self.prompt_lookup_max.unwrap_or(shortest);
        ensure!(
            (1..=longest).contains(&shortest),
            "`prompt_lookup_min` is {shortest}, but must be from 1 to `prompt_lookup_max` ({longest})"
        );
        Ok(DraftSource::Lookup(shortest..=longest))
    }

    fn draft_model(&self, name: &str) -> Result<DraftSource> {
        ensure!(
            self.prompt_lookup_min.or(self.prompt_lookup_max).is_none(),
            "`prompt_lookup_min` and `prompt_lookup_max` go with the method `ngram`"
        );
        Ok(DraftSource::Model { name: name.into(), revision: self.revision.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(keys: &str) -> Result<SpeculativeConfig> {
        format!(r#"{{"num_speculative_tokens": 3, {keys}}}"#).parse()
    }

    #[test]
    fn a_missing_bound_of_the_lookup_takes_the_other() {
        for (keys, lengths) in [
            (r#""model": "ngram""#, 5..=5),
            (r#""method": "ngram", "prompt_lookup_max": 3"#, 3..=3),
            (r#""method": "ngram", "prompt_lookup_min": 7"#, 7..=7),
            (r#""method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4"#, 2..=4),
        ] {
            assert_eq!(parse(keys).unwrap().source, DraftSource::Lookup(lengths));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (keys, name) in [
            (r#""method": "eagle3", "model": "m""#, "eagle3"),
            (r#""model": "m", "speculative_token_tree": "[]""#, "speculative_token_tree"),
            (r#""model": "m", "prompt_lookup_max": 3"#, "prompt_lookup_max"),
            (r#""method": "draft_model""#, "`model`"),
            (r#""method": "ngram", "model": "m""#, "`model`"),
            (r#""method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2"#, "prompt_lookup_min"),
            (r#""method": "ngram", "prompt_lookup_min": 0"#, "prompt_lookup_min"),
        ] {
            let refusal = parse(keys).unwrap_err().to_string();
            assert!(refusal.contains(name), "{refusal}");
        }
        for count in ["null", "0", "16"] {
            let json = format!(r#"{{"method": "ngram", "num_speculative_tokens": {count}}}"#);
            assert!(
                json.parse::<SpeculativeConfig>().unwrap_err().to_string().contains("num_speculative_tokens")
            );
        }
    }
}
