//! The three spellings of structured output: OpenAI's, vLLM's, and vLLM's older `guided_` fields.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::OutputFormat;
use crate::error::{Error, Result, require};

#[derive(Deserialize)]
pub struct Fields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

#[derive(Default, Deserialize)]
struct StructuredOutputs {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    structural_tag: Option<Value>,
    whitespace_pattern: Option<String>,
}

impl Fields {
    pub fn into_format(self) -> Result<Option<OutputFormat>> {
        let named = self.structured_outputs.unwrap_or_default();
        require!(named.structural_tag.is_none(), "structural_tag", "is not supported");

        let mut formats = Vec::from_iter(match self.response_format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonSchema { json_schema: NamedSchema { schema: Some(schema) } }) => {
                Some(json_schema(schema)?)
            }
            Some(_) => Some(OutputFormat::any_json_object()),
        });
        formats.extend((named.json_object == Some(true)).then(OutputFormat::any_json_object));
        for schema in named.json.into_iter().chain(self.guided_json) {
            formats.push(json_schema(schema)?);
        }
        formats.extend(named.regex.into_iter().chain(self.guided_regex).map(OutputFormat::Regex));
        formats.extend(named.choice.into_iter().chain(self.guided_choice).map(OutputFormat::Choice));
        formats.extend(named.grammar.into_iter().chain(self.guided_grammar).map(OutputFormat::Grammar));
        require!(
            formats.len() <= 1,
            "structured_outputs",
            "and its other spellings may name only one constraint"
        );
        if let Some(pattern) = named.whitespace_pattern.or(self.guided_whitespace_pattern)
            && let [OutputFormat::JsonSchema(Value::Object(keywords))] = &mut formats[..]
        {
            keywords.insert("x-guidance".into(), json!({"whitespace_pattern": pattern}));
        }
        Ok(formats.pop())
    }
}

/// A schema may come as a string that holds its JSON.
fn json_schema(schema: Value) -> Result<OutputFormat> {
    let Value::String(text) = schema else { return Ok(OutputFormat::JsonSchema(schema)) };
    serde_json::from_str(&text)
        .map(OutputFormat::JsonSchema)
        .map_err(|error| Error::invalid("structured_outputs", format!("the schema is not JSON: {error}")))
}
