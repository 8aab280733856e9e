//! Everything between text and tokens.

mod byte_pairs;
mod detokenizer;
mod markers;
mod python_json;
mod reasoning;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tool_calls;

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::detokenizer::Detokenizer;
pub use self::markers::MarkerScanner;
pub use self::reasoning::{ReasoningSplitter, THINK_END, THINK_START, Thinking};
pub use self::template::ChatTemplate;
pub use self::tokenizer::Tokenizer;
pub use self::tool_calls::{CallPart, ToolCallSplitter};
use crate::ServiceOptions;

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What a checkpoint says about its text. It needs no weights, so it can load beside them.
pub struct ModelText {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) template: Option<ChatTemplate>,
    /// The text of each special token, under names such as `eos_token`.
    pub(crate) special_tokens: Map<String, Value>,
    pub(crate) eos: Vec<u32>,
    pub(crate) defaults: SamplingDefaults,
}

/// The sampling values that a model's author recommends.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

impl ModelText {
    /// Reads the tokenizer and the chat template from `tokenizer_folder`, and the rest from `model_folder`.
    pub fn load(model_folder: &Path, tokenizer_folder: &Path, options: &ServiceOptions) -> Result<Self> {
        let tokenizer_config = read_json(&tokenizer_folder.join("tokenizer_config.json"))?;
        let special_tokens = special_tokens(tokenizer_folder, &tokenizer_config)?;
        let tokenizer = Arc::new(load_tokenizer(tokenizer_folder, &tokenizer_config, &special_tokens)?);
        let template =
            ChatTemplate::load(tokenizer_folder, &tokenizer_config, options.chat_template.as_deref())?;

        let mut eos =
            Vec::from_iter(special_tokens.get("eos_token").and_then(|text| tokenizer.id(text.as_str()?)));
        for file in ["config.json", "generation_config.json"] {
            let ids = &read_json(&model_folder.join(file))?["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            eos.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        eos.sort_unstable();
        eos.dedup();

        let defaults = SamplingDefaults::load(model_folder, &options.generation_config)?;
        Ok(Self { tokenizer, template, special_tokens, eos, defaults })
    }
}

impl SamplingDefaults {
    fn load(model_folder: &Path, source: &Path) -> Result<Self> {
        let path = match source.to_str() {
            Some("vllm") => return Ok(Self::default()),
            Some("auto") => model_folder.join("generation_config.json"),
            _ => fs::canonicalize(source.join("generation_config.json"))
                .with_context(|| format!("no generation_config.json in {}", source.display()))?,
        };
        let defaults = serde_json::from_value::<Option<Self>>(read_json(&path)?)
            .with_context(|| format!("cannot read {}", path.display()))?
            .unwrap_or_default();
        // Through text, so that 0.7 does not widen to 0.699999988.
        let mut chosen: Map<String, Value> = serde_json::from_str(&serde_json::to_string(&defaults)?)?;
        chosen.retain(|_, value| !value.is_null());
        if !chosen.is_empty() {
            tracing::info!("sampling defaults from generation_config.json: {}", serde_json::json!(chosen));
        }
        Ok(defaults)
    }
}

fn load_tokenizer(folder: &Path, config: &Value, special_tokens: &Map<String, Value>) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    if let Some(json) = read_optional(&path)? {
        return Tokenizer::parse(&json).with_context(|| format!("cannot read {}", path.display()));
    }
    Tokenizer::parse(&byte_pairs::tokenizer_json(folder, config, special_tokens)?.to_string())
        .with_context(|| format!("cannot use vocab.json and merges.txt in {}", folder.display()))
}

fn special_tokens(folder: &Path, tokenizer_config: &Value) -> Result<Map<String, Value>> {
    let legacy = read_json(&folder.join("special_tokens_map.json"))?;
    let text = |name: &str| {
        let token = tokenizer_config.get(name).or(legacy.get(name))?;
        token.get("content").unwrap_or(token).as_str()
    };
    Ok(SPECIAL_TOKENS.into_iter().filter_map(|name| Some((name.to_owned(), text(name)?.into()))).collect())
}

fn read_optional(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => {
            let text = result.with_context(|| format!("cannot read {}", path.display()))?;
            Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
        }
    }
}

/// A file that is absent reads as null.
fn read_json(path: &Path) -> Result<Value> {
    let Some(text) = read_optional(path)? else { return Ok(Value::Null) };
    serde_json::from_str(&text).with_context(|| format!("cannot read {}", path.display()))
}
