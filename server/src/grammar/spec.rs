//! The ways to describe an output, and their grammars.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::gbnf;
use crate::limits::GRAMMAR_BYTES;

/// What a completion must look like.
#[derive(Clone, Debug, PartialEq)]
pub enum OutputFormat {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
    /// Calls to these tools, each a name and a schema of arguments, one call a line.
    ToolCalls {
        tools: Vec<(String, Value)>,
        parallel: bool,
    },
}

impl OutputFormat {
    pub fn any_json_object() -> Self {
        Self::JsonSchema(json!({"type": "object"}))
    }

    pub(super) fn to_lark(&self) -> Result<String> {
        let lark = match self {
            Self::JsonSchema(schema) => format!("start: {}", json_rule(schema)?),
            Self::Regex(regex) => format!("start: /{}/", llguidance::regex_to_lark(regex, "")),
            Self::Choice(choices) => {
                ensure!(!choices.is_empty(), "there is nothing to choose from");
                let literals: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Self::Grammar(grammar) if gbnf::is_gbnf(grammar) => gbnf::to_lark(grammar),
            Self::Grammar(lark) => lark.clone(),
            Self::ToolCalls { tools, parallel } => tool_calls(tools, *parallel)?,
        };
        ensure!(lark.len() <= GRAMMAR_BYTES, "the schema or grammar is larger than {GRAMMAR_BYTES} bytes");
        Ok(lark)
    }
}

fn literal(text: &str) -> String {
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

/// A letter as it stands in one of Lark's strings, which read as JSON's do.
pub(super) fn escaped(letter: char) -> String {
    match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\u{:04x}", letter as u32),
        _ => letter.into(),
    }
}

fn json_rule(schema: &Value) -> Result<String> {
    let mut schema = schema.clone();
    let Some(keywords) = schema.as_object_mut() else { anyhow::bail!("a schema must be a JSON object") };
    // Where whitespace is free, a model that is denied its next word can write it for ever.
    let spacing = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    keywords.entry("x-guidance").or_insert(spacing);
    Ok(format!("%json {schema}"))
}

fn tool_calls(tools: &[(String, Value)], parallel: bool) -> Result<String> {
    let (mut calls, mut rules) = (Vec::new(), String::new());
    for (index, (name, schema)) in tools.iter().enumerate() {
        let head = literal(&format!(r#"{{"name": {}, "arguments": "#, Value::from(name.as_str())));
        calls.push(format!(r#"{head} arguments_{index} "}}""#));
        rules += &format!("arguments_{index}: {}\n", json_rule(schema)?);
    }
    let more = if parallel { r#"("\n" call)*"# } else { "" };
    Ok(format!("start: call {more}\ncall: {}\n{rules}", calls.join(" | ")))
}
