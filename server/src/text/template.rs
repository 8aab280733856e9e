//! Chat templates, rendered as transformers renders them.

use std::path::Path;

use anyhow::{Context, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind};
use serde_json::{Map, Value};

use super::{python_json, read_json, read_optional};
use crate::error::{Error, Result};

const DEFAULT: &str = "default";
/// Some models have a second template, for conversations with tools.
const TOOL_USE: &str = "tool_use";

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
}

impl ChatTemplate {
    /// `chosen` is the user's template or its file, and overrides the model's.
    pub(super) fn load(
        folder: &Path,
        tokenizer_config: &Value,
        chosen: Option<&str>,
    ) -> anyhow::Result<Option<Self>> {
        if let Some(chosen) = chosen {
            let source =
                if chosen.contains('{') { Some(chosen.to_owned()) } else { read_optional(chosen.as_ref())? };
            let source = source
                .with_context(|| format!("--chat-template {chosen} is neither a file nor a template"))?;
            return Self::new(&source.into()).map(Some);
        }
        let found =
            match (read_optional(&folder.join("chat_template.jinja"))?, &tokenizer_config["chat_template"]) {
                (Some(source), _) => source.into(),
                (None, Value::Null) => {
                    read_json(&folder.join("chat_template.json"))?["chat_template"].clone()
                }
                (None, listed) => listed.clone(),
            };
        if found.is_null() {
            return Ok(None);
        }
        // Completions need no template, so a broken one stops only chat.
        Ok(Self::new(&found).inspect_err(|error| tracing::warn!("chat is unavailable: {error:#}")).ok())
    }

    /// Takes one template, or a list of named ones.
    fn new(templates: &Value) -> anyhow::Result<Self> {
        let named = |name: &str| match templates {
            Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            single => single.as_str().filter(|_| name == DEFAULT),
        };
        ensure!(named(DEFAULT).is_some(), "the model has no default chat template");

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Python cannot iterate over None, and templates test `tools` that way.
        environment
            .add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        for name in [DEFAULT, TOOL_USE] {
            if let Some(source) = named(name) {
                // Jinja reads every line ending as a newline.
                let source = &source.replace("\r\n", "\n");
                environment
                    .add_template_owned(name, without_generation_tags(source))
                    .context("bad chat template")?;
            }
        }
        Ok(Self { environment, source: named(DEFAULT).unwrap_or_default().to_owned() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| has_tools);
        for_tools
            .map_or_else(|| self.environment.get_template(DEFAULT), Ok)
            .and_then(|template| template.render(minijinja::Value::from(Serde(variables))))
            .map_err(|error| {
                Error::invalid("messages", format!("the chat template refused the messages: {error}"))
            })
    }
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `{% generation %}` marks text for training. A plain scope renders the same, whitespace control included.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, part)| {
        let tag =
            part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
            _ => part.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
