//! A chat's messages, put into the shape that templates expect.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, require};
use crate::text::ModelText;

/// The fields have the names and meanings of a chat request's.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    #[serde(default)]
    pub tools: Vec<Value>,
    /// Defaults to true, unless the final message is continued.
    pub add_generation_prompt: Option<bool>,
    #[serde(default)]
    pub continue_final_message: bool,
    /// Templates write their own, so this is rarely wanted.
    #[serde(default)]
    pub add_special_tokens: bool,
    #[serde(default)]
    pub chat_template_kwargs: Map<String, Value>,
    pub documents: Option<Vec<Value>>,
    pub reasoning_effort: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Message {
    pub role: String,
    /// A string, a list of text parts, or null.
    #[serde(default)]
    pub content: Value,
    /// Such as `tool_calls` and `reasoning`.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.into(), other: Map::new() }
    }

    fn text(&self) -> Result<String> {
        let unreadable =
            |what: &str| Error::invalid("messages", format!("messages may hold only text, not {what}"));
        let part_text = |part: &Value| {
            let text = part.as_str().or_else(|| match part["type"].as_str()? {
                "text" | "input_text" | "output_text" => part["text"].as_str(),
                "refusal" => part["refusal"].as_str(),
                _ => None,
            });
            text.map(str::to_owned).ok_or_else(|| unreadable(&format!("a part of type {}", part["type"])))
        };
        match &self.content {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            Value::Array(parts) => Ok(parts.iter().map(part_text).collect::<Result<Vec<_>>>()?.join("\n")),
            _ => Err(unreadable("a number, a boolean or an object")),
        }
    }

    fn for_template(&self) -> Result<Map<String, Value>> {
        let mut message =
            Map::from_iter([("role".into(), json!(self.role)), ("content".into(), json!(self.text()?))]);
        // Templates test whether a key is present, so an empty one must go.
        let present = self.other.iter().filter(|(_, value)| !value.is_null() && **value != json!([]));
        message.extend(present.map(|(key, value)| (key.clone(), value.clone())));

        if let Some(reasoning) = message.get("reasoning").or(message.get("reasoning_content")).cloned() {
            message.extend(["reasoning", "reasoning_content"].map(|key| (key.to_owned(), reasoning.clone())));
        }
        // The API carries arguments as a string of JSON, and templates take them as an object.
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(text) = arguments.as_str() {
                *arguments =
                    serde_json::from_str(if text.is_empty() { "{}" } else { text }).map_err(|error| {
                        Error::invalid("messages", format!("a tool call's arguments are not JSON: {error}"))
                    })?;
            }
        }
        Ok(message)
    }
}

impl Conversation {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// The final message's text, if the reply carries on in the same voice.
    pub(crate) fn echo(&self) -> Result<String> {
        let carries_on = |last: &&Message| last.role == "assistant" || !self.adds_generation_prompt();
        self.messages.last().filter(carries_on).map_or(Ok(String::new()), Message::text)
    }

    fn adds_generation_prompt(&self) -> bool {
        self.add_generation_prompt.unwrap_or(!self.continue_final_message)
    }

    pub(crate) fn render(&self, model: &ModelText) -> Result<String> {
        /// Follows the final message's text, to show where the template's closing tokens begin.
        const CUT: &str = "CONTINUE_FINAL_MESSAGE_TAG";

        let Some(template) = &model.template else {
            return Err(Error::invalid(
                "messages",
                "this model has no chat template; give one with --chat-template",
            ));
        };
        require!(!self.messages.is_empty(), "messages", "is empty");
        let add_generation_prompt = self.adds_generation_prompt();
        let conflict = add_generation_prompt && self.continue_final_message;
        require!(!conflict, "continue_final_message", "cannot be combined with add_generation_prompt");

        let mut messages = self.messages.iter().map(Message::for_template).collect::<Result<Vec<_>>>()?;
        if self.continue_final_message
            && let Some(Value::String(text)) =
                messages.last_mut().and_then(|message| message.get_mut("content"))
        {
            *text += &format!("{CUT} ");
        }
        let mut variables = model.special_tokens.clone();
        if let Some(effort) = &self.reasoning_effort {
            variables.insert("reasoning_effort".into(), json!(effort));
            variables.insert("enable_thinking".into(), json!(effort != "none"));
        }
        variables.extend(self.chat_template_kwargs.clone());
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), json!((!self.tools.is_empty()).then_some(&self.tools)));
        variables.insert("documents".into(), json!(self.documents));
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());

        let rendered = template.render(&variables)?;
        if !self.continue_final_message {
            return Ok(rendered);
        }
        match rendered.rsplit_once(CUT) {
            Some((kept, rest)) if rest.starts_with(' ') => Ok(kept.to_owned()),
            // The template trims messages, so it would have trimmed this one.
            Some((kept, _)) => Ok(kept.trim_end().to_owned()),
            None => {
                Err(Error::invalid("continue_final_message", "the chat template drops the final message"))
            }
        }
    }
}
