//! What requests may ask for. `docs/server.md` states the same figures.

use std::time::Duration;

pub const BODY_BYTES: usize = 16 << 20;
/// Over all requests that are being received or read.
pub const BUFFERED_BYTES: usize = 512 << 20;
/// Prompt tokens, over all unfinished requests.
pub const QUEUED_TOKENS: usize = 256 << 20;
/// Prompts times `n`.
pub const CHOICES: usize = 1024;
/// Over all choices.
pub const PROMPT_TOKENS: usize = 4 << 20;
/// Over all choices and positions, alternatives included.
pub const LOGPROBS: usize = 1 << 20;
/// Stop strings, and bad words.
pub const PHRASES: usize = 256;
pub const PHRASE_BYTES: usize = 512;
/// Stop token ids, and logit biases.
pub const LISTED_TOKENS: usize = 1024;
/// Allowed token ids, over all choices.
pub const ALLOWED_TOKENS: usize = 4 << 20;
/// A schema, regex, grammar or list of choices.
pub const GRAMMAR_BYTES: usize = 128 << 10;
pub const GRAMMAR_TIMEOUT: Duration = Duration::from_secs(10);
/// A request id, or a cache salt.
pub const LABEL_BYTES: usize = 256;
/// For a request's head to arrive, for its body, and for a reader that takes nothing.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
