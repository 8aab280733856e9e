//! `/v1/completions`.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::logprobs::CompletionLogprobs;
use super::reply::Writer;
use super::{Body, Reply, ReplyOptions};
use crate::error::{Error, ErrorKind, Result, require};
use crate::limits::CHOICES;
use crate::text::Thinking;
use crate::{Completion, Generation, SamplingParams, Service};

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    echo: bool,
    logprobs: Option<usize>,
    add_special_tokens: Option<bool>,
}

enum Prompts {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

impl Prompts {
    /// Each wrong guess fails at the first element, so a long prompt is parsed once.
    fn parse(json: &str) -> Option<Self> {
        let text = || serde_json::from_str(json).map(|text| Self::Texts(vec![text]));
        let texts = |_| serde_json::from_str(json).map(Self::Texts);
        let ids = |_| serde_json::from_str(json).map(|ids| Self::Tokens(vec![ids]));
        let lists_of_ids = |_| serde_json::from_str(json).map(Self::Tokens);
        text().or_else(texts).or_else(ids).or_else(lists_of_ids).ok()
    }
}

pub(super) fn start(
    service: &Arc<Service>,
    body: &Body,
    mut params: SamplingParams,
    options: ReplyOptions,
    arrived: Instant,
) -> Result<Reply> {
    let Fields { echo, logprobs, add_special_tokens } = body.read()?;
    let max_tokens = *params.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    require!(max_tokens > 0 || echo, "max_tokens", "must be at least 1, unless echo is true");
    let reports_prompt_logprobs = params.prompt_logprobs.is_some();
    params.logprobs = logprobs;
    params.prompt_logprobs = params.prompt_logprobs.or(logprobs.filter(|_| echo));

    let (mut texts, prompts) = match body.raw("prompt").and_then(Prompts::parse) {
        Some(Prompts::Tokens(prompts)) => (Vec::new(), prompts),
        Some(Prompts::Texts(texts)) => {
            require!(texts.len() <= CHOICES, "prompt", "may hold at most {CHOICES} prompts");
            let encode =
                |text: &String| service.encode_prompt(text, add_special_tokens.unwrap_or(true), &params);
            let prompts = texts.iter().map(encode).collect::<Result<_>>()?;
            (texts, prompts)
        }
        None => {
            let message = "prompt must be a string, a list of token ids, or a list of either";
            return Err(Error::new(ErrorKind::Malformed, message).about("prompt"));
        }
    };
    if !echo || params.truncate_prompt_tokens.is_some() {
        texts = Vec::new();
    }
    let generation = service.submit(prompts, params, Thinking::Over, arrived)?;
    let offsets = logprobs.map(|_| vec![0; generation.choices()]);
    let writer = Writer::Completions(CompletionWriter { echo, texts, offsets });
    Ok(Reply::new(generation, writer, options, reports_prompt_logprobs))
}

pub(super) struct CompletionWriter {
    echo: bool,
    /// The prompts as they were written, where those are to be echoed.
    texts: Vec<String>,
    /// With logprobs, how many characters each choice's tokens have had.
    offsets: Option<Vec<usize>>,
}

#[derive(Serialize)]
pub(super) struct CompletionChoice {
    text: String,
    logprobs: Option<CompletionLogprobs>,
}

impl CompletionWriter {
    pub fn write(
        &mut self,
        part: &mut Completion,
        is_first: bool,
        generation: &Generation,
    ) -> CompletionChoice {
        let tokenizer = &generation.service().text.tokenizer;
        let mut text = std::mem::take(&mut part.text);
        let mut echoed: &[u32] = &[];
        if self.echo && is_first {
            let index;
            (index, echoed) = generation.prompt(part.index);
            text = self.texts.get(index).cloned().unwrap_or_else(|| tokenizer.decode(echoed)) + &text;
        }
        let logprobs = self.offsets.as_mut().map(|offsets| {
            let mut logprobs = CompletionLogprobs::default();
            let prompt = echoed.iter().zip([None].into_iter().chain(part.prompt_logprobs.iter().map(Some)));
            for (&token, scores) in prompt.chain(part.tokens.iter().zip(part.logprobs.iter().map(Some))) {
                logprobs.push(tokenizer, token, scores, &mut offsets[part.index]);
            }
            logprobs
        });
        CompletionChoice { text, logprobs }
    }
}
