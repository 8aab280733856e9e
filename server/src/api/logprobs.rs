//! The three shapes that logprobs take on the wire.

use std::collections::BTreeMap;

use ingot_runtime::step::Logprobs;
use serde::{Serialize, Serializer};

use crate::text::Tokenizer;

/// JSON cannot carry −∞.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// The likeliest tokens and then, if it is not among them, the chosen one: each with its logprob and rank.
fn candidates(chosen: u32, logprobs: &Logprobs) -> impl Iterator<Item = (u32, f32, u32)> {
    let top = logprobs.top.iter().zip(1..).map(|(&(token, logprob), rank)| (token, finite(logprob), rank));
    let is_listed = logprobs.top.iter().any(|&(token, _)| token == chosen);
    top.chain((!is_listed).then_some((chosen, finite(logprobs.chosen), logprobs.rank)))
}

/// Parallel arrays, for `/v1/completions`.
#[derive(Default, Serialize)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Alternatives>>,
    text_offset: Vec<usize>,
}

/// An object whose keys keep their order, the likeliest first.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl CompletionLogprobs {
    /// Adds a token that starts `offset` characters into the text, and moves `offset` past it.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        token: u32,
        logprobs: Option<&Logprobs>,
        offset: &mut usize,
    ) {
        let text = tokenizer.text(token).into_owned();
        self.text_offset.push(*offset);
        *offset += text.chars().count();
        self.tokens.push(text);
        self.token_logprobs.push(logprobs.map(|logprobs| finite(logprobs.chosen)));
        self.top_logprobs.push(logprobs.map(|logprobs| {
            let mut alternatives: Vec<(String, f32)> = Vec::new();
            for (token, logprob, _) in candidates(token, logprobs) {
                // Of two tokens that read the same, the likelier stays.
                let text = tokenizer.text(token);
                if alternatives.iter().all(|(listed, _)| *listed != text) {
                    alternatives.push((text.into_owned(), logprob));
                }
            }
            Alternatives(alternatives)
        }));
    }
}

/// A list of tokens, for `/v1/chat/completions`.
#[derive(Serialize)]
pub struct ChatLogprobs {
    content: Vec<ChatPosition>,
}

#[derive(Serialize)]
struct ChatPosition {
    #[serde(flatten)]
    chosen: ChatToken,
    top_logprobs: Vec<ChatToken>,
}

#[derive(Serialize)]
struct ChatToken {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn new(tokenizer: &Tokenizer, tokens: &[u32], logprobs: &[Logprobs]) -> Self {
        let describe = |token, logprob| ChatToken {
            token: tokenizer.text(token).into_owned(),
            logprob: finite(logprob),
            bytes: tokenizer.bytes(token).to_vec(),
        };
        let content = tokens.iter().zip(logprobs).map(|(&token, logprobs)| ChatPosition {
            chosen: describe(token, logprobs.chosen),
            top_logprobs: logprobs.top.iter().map(|&(token, logprob)| describe(token, logprob)).collect(),
        });
        Self { content: content.collect() }
    }
}

/// Candidates by token id, for each position of a prompt. The first position has none.
pub type PromptLogprobs = Vec<Option<BTreeMap<u32, RankedToken>>>;

#[derive(Serialize)]
pub struct RankedToken {
    logprob: f32,
    rank: u32,
    decoded_token: String,
}

pub fn prompt_logprobs(tokenizer: &Tokenizer, prompt: &[u32], logprobs: &[Logprobs]) -> PromptLogprobs {
    let describe = |(token, logprob, rank)| {
        (token, RankedToken { logprob, rank, decoded_token: tokenizer.text(token).into_owned() })
    };
    let scored = prompt.iter().skip(1).zip(logprobs);
    let positions =
        scored.map(|(&token, logprobs)| Some(candidates(token, logprobs).map(describe).collect()));
    std::iter::once(None).chain(positions).collect()
}
