//! The sizes that a graph is specialised to.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{Rows, Type};

/// Which steps a bucket can run.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    /// Every sequence brings one token, and output `i` is the logits of token `i`.
    Decode,
    /// Sequences bring any number of tokens, and any of those may be outputs.
    Mixed,
}

impl Phase {
    pub const ALL: [Self; 2] = [Self::Decode, Self::Mixed];
}

/// Caps on a step's run-time extents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bucket {
    pub phase: Phase,
    pub tokens: usize,
    /// Caps the step's outputs and its sequences alike.
    pub outputs: usize,
}

impl Bucket {
    pub fn decode(tokens: usize) -> Self {
        Self { phase: Phase::Decode, tokens, outputs: tokens }
    }

    pub fn mixed(tokens: usize, outputs: usize) -> Self {
        Self { phase: Phase::Mixed, tokens, outputs: outputs.min(tokens) }
    }

    /// Whether this bucket has the phase and the tokens for every step of `other`.
    pub fn covers(self, other: Self) -> bool {
        self.phase >= other.phase && self.tokens >= other.tokens
    }

    /// The most rows that a step touches in a value. Of a cache, that counts only the appended ones.
    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens | Rows::Cached => self.tokens,
            Rows::Outputs => self.outputs,
            Rows::Fixed(rows) => rows,
        }
    }

    pub fn bytes(self, ty: Type) -> usize {
        self.rows(ty.rows) * ty.row_bytes()
    }
}

/// Reads `decode:TOKENS`, `mixed:TOKENS` or `mixed:TOKENS:OUTPUTS`.
impl FromStr for Bucket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || match text.split(':').collect::<Vec<_>>()[..] {
            ["decode", tokens] => Some(Self::decode(tokens.parse().ok()?)),
            ["mixed", tokens] => Some(Self::mixed(tokens.parse().ok()?, usize::MAX)),
            ["mixed", tokens, outputs] => Some(Self::mixed(tokens.parse().ok()?, outputs.parse().ok()?)),
            _ => None,
        };
        parse()
            .with_context(|| format!("`{text}` is not a bucket such as decode:8, mixed:512 or mixed:512:8"))
    }
}
