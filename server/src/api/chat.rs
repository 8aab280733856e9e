//! `/v1/chat/completions`.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::logprobs::ChatLogprobs;
use super::reply::Writer;
use super::tools::{self, ToolUse};
use super::{Body, Reply, ReplyOptions, random_id};
use crate::error::{Result, require};
use crate::text::{CallPart, ReasoningSplitter, Tokenizer, ToolCallSplitter};
use crate::{Completion, Conversation, SamplingParams, Service};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    max_completion_tokens: Option<usize>,
    logprobs: bool,
    top_logprobs: usize,
    include_reasoning: Option<bool>,
    echo: bool,
}

pub(super) fn start(
    service: &Arc<Service>,
    body: &Body,
    mut params: SamplingParams,
    options: ReplyOptions,
    arrived: Instant,
) -> Result<Reply> {
    let fields: Fields = body.read()?;
    require!(fields.logprobs || fields.top_logprobs == 0, "top_logprobs", "needs logprobs to be true");
    params.logprobs = fields.logprobs.then_some(fields.top_logprobs);
    params.max_tokens = fields.max_completion_tokens.or(params.max_tokens);
    require!(params.max_tokens != Some(0), "max_tokens", "must be at least 1");

    let conversation: Conversation = body.read()?;
    let tool_use = body.read::<tools::Fields>()?.apply(&conversation.tools, &service.options, &mut params)?;
    let (prompt, thinking) = service.encode_chat(&conversation, &params)?;
    let echo = if fields.echo { conversation.echo()? } else { String::new() };
    let reports_prompt_logprobs = params.prompt_logprobs.is_some();
    let generation = service.submit(vec![prompt], params, thinking, arrived)?;

    let splitters =
        |_| (ReasoningSplitter::new(thinking), tool_use.map(|it| ToolCallSplitter::new(it.format)));
    let writer = ChatWriter {
        splitters: (0..generation.choices()).map(splitters).collect(),
        echo,
        stream: options.stream,
        logprobs: fields.logprobs,
        include_reasoning: fields.include_reasoning.unwrap_or(true),
        tool_use,
    };
    Ok(Reply::new(generation, Writer::Chat(writer), options, reports_prompt_logprobs))
}

pub(super) struct ChatWriter {
    /// For each choice.
    splitters: Vec<(ReasoningSplitter, Option<ToolCallSplitter>)>,
    /// Opens each choice's content.
    echo: String,
    stream: bool,
    logprobs: bool,
    include_reasoning: bool,
    tool_use: Option<ToolUse>,
}

#[derive(Serialize)]
pub(super) struct ChatChoice {
    #[serde(flatten)]
    message: Placed,
    logprobs: Option<ChatLogprobs>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Placed {
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first part has an id, a type and a name.
#[derive(Serialize)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChatWriter {
    pub fn write(&mut self, part: &mut Completion, is_first: bool, tokenizer: &Tokenizer) -> ChatChoice {
        let (reasoning_splitter, call_splitter) = &mut self.splitters[part.index];
        let is_last = part.finish.is_some();
        let (reasoning, answer) = reasoning_splitter.push(std::mem::take(&mut part.text), is_last);
        let (mut content, mut calls) = match call_splitter {
            Some(splitter) => splitter.push(&answer, is_last),
            None => (answer, Vec::new()),
        };
        if is_first {
            content.insert_str(0, &self.echo);
        }
        calls.retain(|call| self.tool_use.is_some_and(|tool_use| call.index < tool_use.most_calls));

        let says_something_else = !reasoning.is_empty() || !calls.is_empty();
        let message = Message {
            role: is_first.then_some("assistant"),
            content: (!content.is_empty() || !says_something_else).then_some(content),
            reasoning: if self.include_reasoning { reasoning } else { String::new() },
            tool_calls: calls.into_iter().map(|call| self.tool_call(call)).collect(),
        };
        ChatChoice {
            message: if self.stream { Placed::Delta(message) } else { Placed::Message(message) },
            logprobs: self.logprobs.then(|| ChatLogprobs::new(tokenizer, &part.tokens, &part.logprobs)),
        }
    }

    /// Whether the model has called tools of its own choosing.
    pub fn called_tools(&self, choice: usize) -> bool {
        let has_calls = self.splitters[choice].1.as_ref().is_some_and(|splitter| splitter.calls() > 0);
        has_calls && self.tool_use.is_some_and(|tool_use| !tool_use.is_named)
    }

    fn tool_call(&self, CallPart { index, name, arguments }: CallPart) -> ToolCall {
        ToolCall {
            index: self.stream.then_some(index),
            id: name.is_some().then(|| format!("chatcmpl-tool-{}", random_id())),
            r#type: name.is_some().then_some("function"),
            function: Function { name, arguments },
        }
    }
}
