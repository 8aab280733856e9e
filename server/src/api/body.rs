//! A request's JSON, from which each reader takes the fields that it knows.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, ErrorKind, Result, require};

/// Fields that would change the answer, each with the one value under which it would not.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("use_beam_search", "false"),
    ("suffix", r#""""#),
    ("prompt_embeds", "null"),
    ("logits_processors", "[]"),
    ("logprob_token_ids", "[]"),
    ("repetition_detection", "null"),
    ("thinking_token_budget", "null"),
    ("return_tokens_as_token_ids", "false"),
    ("kv_transfer_params", "{}"),
    ("chat_template", "null"),
    ("functions", "[]"),
    ("audio", "null"),
    ("modalities", r#"["text"]"#),
    ("structural_tag", "null"),
];

/// A field that is null counts as absent, and one that nobody reads is ignored.
pub struct Body<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Body<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json).map_err(|error| {
            Error::new(ErrorKind::Malformed, format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|_, value| value.get() != "null");
        Ok(Self(fields))
    }

    pub fn raw(&self, field: &str) -> Option<&'a str> {
        self.0.get(field).map(|value| value.get())
    }

    pub fn read<T: Deserialize<'a>>(&self) -> Result<T> {
        let fields = self.0.iter().map(|(name, &value)| (name.as_str(), value));
        serde_path_to_error::deserialize(MapDeserializer::<_, serde_json::Error>::new(fields)).map_err(
            |error| {
                let param = error.path().iter().next().map(ToString::to_string);
                Error { kind: ErrorKind::Malformed, message: error.to_string(), param }
            },
        )
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        let parse = |json| serde_json::from_str::<Value>(json).ok();
        for &(field, harmless) in UNSUPPORTED {
            require!(
                self.raw(field).is_none_or(|value| parse(value) == parse(harmless)),
                field,
                "is not supported"
            );
        }
        Ok(())
    }
}
