//! Whether, and how, a chat may call tools.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Result, require};
use crate::{OutputFormat, SamplingParams, ServiceOptions, ToolFormat};

#[derive(Deserialize)]
pub struct Fields {
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
#[serde(
    expecting = r#"expected "none", "auto", "required" or {"type": "function", "function": {"name": …}}"#
)]
enum ToolChoice {
    None,
    Auto,
    Required,
    #[serde(untagged)]
    Named {
        function: Function,
    },
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Value>,
}

/// How to find the calls in a reply.
#[derive(Clone, Copy)]
pub struct ToolUse {
    pub format: ToolFormat,
    pub most_calls: usize,
    /// The caller chose the tool, so the reply finishes with `stop` and not with `tool_calls`.
    pub is_named: bool,
}

impl Fields {
    /// Where a call is required, this constrains `params` to produce one.
    pub fn apply(
        self,
        tools: &[Value],
        options: &ServiceOptions,
        params: &mut SamplingParams,
    ) -> Result<Option<ToolUse>> {
        let mut functions = tools.iter().map(function).collect::<Result<Vec<_>>>()?;
        let choice = self.tool_choice.unwrap_or(ToolChoice::Auto);
        let is_named = matches!(choice, ToolChoice::Named { .. });
        let parallel = self.parallel_tool_calls.unwrap_or(true) && !is_named;
        let tool_use =
            |format| Some(ToolUse { format, most_calls: if parallel { usize::MAX } else { 1 }, is_named });
        match choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if functions.is_empty() => return Ok(None),
            ToolChoice::Auto => {
                let format = options.tool_call_parser.filter(|_| options.enable_auto_tool_choice);
                require!(
                    format.is_some(),
                    "tool_choice",
                    "\"auto\" needs --enable-auto-tool-choice and --tool-call-parser"
                );
                if format == Some(ToolFormat::Hermes) {
                    // In some vocabularies the tags are special tokens.
                    params.skip_special_tokens = Some(false);
                }
                return Ok(format.and_then(tool_use));
            }
            ToolChoice::Required => {}
            ToolChoice::Named { function } => functions.retain(|(name, _)| *name == function.name),
        }
        require!(!functions.is_empty(), "tool_choice", "needs a matching entry in tools");
        require!(
            params.format.is_none(),
            "tool_choice",
            "cannot force a call when the output is also structured"
        );
        params.format = Some(OutputFormat::ToolCalls { tools: functions, parallel });
        Ok(tool_use(ToolFormat::Llama3Json))
    }
}

/// A tool's name, and the schema of its arguments.
fn function(tool: &Value) -> Result<(String, Value)> {
    let Function { name, parameters } = Function::deserialize(&tool["function"]).map_err(|error| {
        Error::invalid("tools", format!("each tool must have a function with a name: {error}"))
    })?;
    let mut schema = parameters.unwrap_or_else(|| json!({"additionalProperties": false}));
    if let Some(keywords) = schema.as_object_mut() {
        keywords.entry("type").or_insert("object".into());
    }
    Ok((name, schema))
}
