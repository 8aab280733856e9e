//! What callers ask of the engine, and what it tells them.

use std::sync::Arc;

use anyhow::Result;
use ingot_ir::plan::PAGE_TOKENS;

use crate::step::{Capacity, Draw, Logprobs, MAX_TOP_LOGPROBS};

/// One sequence to generate.
#[derive(Clone, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// At least one.
    pub max_tokens: usize,
    /// No stop token is drawn until this many others have been, unless nothing else is allowed.
    pub min_tokens: usize,
    pub stop_tokens: Vec<u32>,
    /// Its key is the sequence's seed.
    pub draw: Draw,
    pub penalties: Penalties,
    pub logit_bias: Vec<(u32, f32)>,
    pub allowed_tokens: Option<Vec<u32>>,
    /// Runs of tokens that are never completed.
    pub bad_words: Vec<Vec<u32>>,
    pub grammar: Option<Arc<dyn Grammar>>,
    /// Report each generated token's logprob, with this many alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// The lowest goes first.
    pub priority: i64,
    /// Only requests with the same salt share cached pages.
    pub cache_salt: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Scales the logit of every token in the prompt or the output.
    pub repetition: f32,
    /// Is subtracted from the logit of every token in the output.
    pub presence: f32,
    /// Is subtracted once for each time that a token is in the output.
    pub frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

/// Grammar code recurses as deeply as a user's grammar nests. A stack's untouched pages cost nothing.
pub const GRAMMAR_STACK_BYTES: usize = 256 << 20;

/// A language that the output must stay within.
pub trait Grammar: Send + Sync {
    fn start(&self) -> Box<dyn Guide>;
}

/// One sequence's place in its grammar.
pub trait Guide: Send {
    /// Moves past `token`, which only the first call lacks, and returns the bit set of those that may follow.
    fn advance(&mut self, token: Option<u32>) -> Result<Vec<u32>>;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The sequence has left the queue for the first time.
    Started {
        cached_tokens: usize,
    },
    /// The logprobs of every prompt token but the first. This precedes the first token.
    PromptScored(Vec<Logprobs>),
    Token {
        id: u32,
        logprobs: Option<Logprobs>,
        finish: Option<Finish>,
    },
    /// The request's own constraints cannot be met, so a retry would end the same way.
    Unsatisfiable(String),
    Failed(String),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Token { finish: Some(_), .. } | Self::Unsatisfiable(_) | Self::Failed(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    Length,
}

/// Why a request can never run.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidRequest {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("max_tokens must be at least 1")]
    NoOutput,
    #[error("the request needs {needed} tokens, but the maximum context length is {context}")]
    TooLong { needed: usize, context: usize },
    #[error("{field} holds token {token}, but the vocabulary has only {vocabulary}")]
    UnknownToken { field: &'static str, token: u32, vocabulary: usize },
    #[error("at most {MAX_TOP_LOGPROBS} logprobs can be reported")]
    TooManyLogprobs,
}

impl Capacity {
    /// The most tokens of one sequence that fit both the context and the pool.
    pub fn longest_sequence(&self) -> usize {
        self.context.min(self.pages * PAGE_TOKENS)
    }
}

impl Request {
    /// Whatever passes can finish, and is safe to hand to a kernel.
    pub(crate) fn check(&self, capacity: &Capacity) -> Result<(), InvalidRequest> {
        if self.prompt.is_empty() {
            return Err(InvalidRequest::EmptyPrompt);
        }
        // The last token is drawn but never read, so it takes no room.
        let read_back = self.max_tokens.checked_sub(1).ok_or(InvalidRequest::NoOutput)?;
        let (needed, context) = (self.prompt.len().saturating_add(read_back), capacity.longest_sequence());
        if needed > context {
            return Err(InvalidRequest::TooLong { needed, context });
        }
        if self.logprobs.max(self.prompt_logprobs) > Some(MAX_TOP_LOGPROBS) {
            return Err(InvalidRequest::TooManyLogprobs);
        }
        let vocabulary = capacity.vocabulary;
        let largest_tokens = [
            ("prompt", self.prompt.iter().max()),
            ("stop_token_ids", self.stop_tokens.iter().max()),
            ("logit_bias", self.logit_bias.iter().map(|(token, _)| token).max()),
            ("allowed_token_ids", self.allowed_tokens.iter().flatten().max()),
            ("bad_words", self.bad_words.iter().flatten().max()),
        ];
        for (field, token) in largest_tokens {
            if let Some(&token) = token.filter(|&&token| token as usize >= vocabulary) {
                return Err(InvalidRequest::UnknownToken { field, token, vocabulary });
            }
        }
        Ok(())
    }
}
