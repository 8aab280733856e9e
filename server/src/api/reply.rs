//! The envelope around a route's choices: one JSON document, or a stream of server-sent events.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::Value;

use super::chat::{ChatChoice, ChatWriter};
use super::completions::{CompletionChoice, CompletionWriter};
use super::logprobs::{PromptLogprobs, prompt_logprobs};
use super::{ReplyOptions, random_id};
use crate::error::Result;
use crate::{Completion, FinishReason, Generation, Usage};

const DONE: &[u8] = b"data: [DONE]\n\n";

/// The answer to a request that has been queued. Dropping it cancels the request.
pub struct Reply {
    generation: Generation,
    writer: Writer,
    options: ReplyOptions,
    reports_prompt_logprobs: bool,
    id: String,
    created: i64,
    /// Which choices have had a part written.
    begun: Vec<bool>,
    ended: bool,
}

pub(super) enum Writer {
    Completions(CompletionWriter),
    Chat(ChatWriter),
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Choice],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(flatten)]
    prompt: PromptDetails,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptDetails,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content {
    Completion(CompletionChoice),
    Chat(ChatChoice),
}

/// A completion's choice carries these. A chat has one prompt, so there the envelope does.
#[derive(Default, Serialize)]
struct PromptDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

impl Reply {
    pub(super) fn new(
        generation: Generation,
        writer: Writer,
        options: ReplyOptions,
        reports_prompt_logprobs: bool,
    ) -> Self {
        let prefix = if matches!(writer, Writer::Chat(_)) { "chatcmpl" } else { "cmpl" };
        let id = options.request_id.as_deref().map_or_else(|| random_id().into(), Cow::from);
        Self {
            id: format!("{prefix}-{id}"),
            created: jiff::Timestamp::now().as_second(),
            begun: vec![false; generation.choices()],
            ended: false,
            generation,
            writer,
            options,
            reports_prompt_logprobs,
        }
    }

    /// Whether the request asked for events.
    pub fn is_stream(&self) -> bool {
        self.options.stream
    }

    /// Waits for the whole reply.
    pub async fn into_json(mut self) -> Result<Vec<u8>> {
        let completions = self.generation.finish().await?;
        let choices = completions.into_iter().map(|whole| self.choice(whole)).collect();
        let mut json = Vec::new();
        self.write(choices, Some(self.generation.usage()), &mut json);
        Ok(json)
    }

    /// Waits for the next token's event, or for the events that end the stream. Safe to use in `select!`.
    pub async fn next_event(&mut self) -> Option<Vec<u8>> {
        if self.ended {
            return None;
        }
        let stream_options = self.options.stream_options.unwrap_or_default();
        let include_usage = stream_options.include_usage == Some(true);
        let next = self.generation.next().await;
        self.ended = !matches!(next, Ok(Some(_)));

        let mut events = Vec::with_capacity(256);
        events.extend_from_slice(b"data: ");
        match next {
            Ok(Some(part)) => {
                let continuous = include_usage && stream_options.continuous_usage_stats == Some(true);
                let usage = continuous.then(|| self.generation.choice_usage(part.index));
                let choice = self.choice(part);
                self.write(vec![choice], usage, &mut events);
            }
            Ok(None) if include_usage => self.write(Vec::new(), Some(self.generation.usage()), &mut events),
            Ok(None) => return Some(DONE.to_vec()),
            Err(error) => events.extend_from_slice(error.to_json().to_string().as_bytes()),
        }
        events.extend_from_slice(b"\n\n");
        if self.ended {
            events.extend_from_slice(DONE);
        }
        Some(events)
    }

    fn choice(&mut self, mut part: Completion) -> Choice {
        let (index, is_first) = (part.index, !std::mem::replace(&mut self.begun[part.index], true));
        let (_, prompt) = self.generation.prompt(index);
        let tokenizer = &self.generation.service().text.tokenizer;
        let prompt = PromptDetails {
            prompt_logprobs: self
                .reports_prompt_logprobs
                .then(|| prompt_logprobs(tokenizer, prompt, &part.prompt_logprobs)),
            prompt_token_ids: (self.options.return_token_ids && is_first).then(|| prompt.to_vec()),
        };
        let (content, called_tools) = match &mut self.writer {
            Writer::Completions(writer) => {
                (Content::Completion(writer.write(&mut part, is_first, &self.generation)), false)
            }
            Writer::Chat(writer) => {
                (Content::Chat(writer.write(&mut part, is_first, tokenizer)), writer.called_tools(index))
            }
        };
        let finish_reason = part.finish.as_ref().map(|reason| match reason {
            FinishReason::Length => "length",
            _ if called_tools => "tool_calls",
            _ => "stop",
        });
        let stop_reason = match part.finish {
            Some(FinishReason::StopToken(id)) => id.into(),
            Some(FinishReason::StopString(text)) => text.into(),
            _ => Value::Null,
        };
        let token_ids = self.options.return_token_ids.then_some(part.tokens);
        Choice { index, content, finish_reason, stop_reason, token_ids, prompt }
    }

    fn write(&self, mut choices: Vec<Choice>, usage: Option<Usage>, out: &mut Vec<u8>) {
        let mut prompt = PromptDetails::default();
        let object = match self.writer {
            Writer::Completions(_) => "text_completion",
            Writer::Chat(_) => {
                choices.iter_mut().for_each(|choice| prompt = std::mem::take(&mut choice.prompt));
                if self.options.stream { "chat.completion.chunk" } else { "chat.completion" }
            }
        };
        let model = &self.generation.service().options.served_model_name[0];
        let envelope =
            Envelope { id: &self.id, object, created: self.created, model, choices: &choices, usage, prompt };
        serde_json::to_writer(out, &envelope).expect("a reply is plain data, and memory takes any write");
    }
}
