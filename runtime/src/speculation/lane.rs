//! The chunks that the host describes before it knows their tokens or their positions.

use std::ops::Range;

use crate::step::Sample;

/// Stands for the tokens, position and draw keys of a chunk, which an executor *settles* just before it runs.
///
/// Call the last token that a sequence has drawn its *newest*. If the target model's previous step checks drafts
/// of that sequence, the newest is the draw after the last accepted one. The chunk then moves on by as many
/// positions as were accepted, and its pages must allow for all.
#[derive(Clone, Debug)]
pub struct Lane {
    /// In [`crate::step::Step::chunks`].
    pub chunk: usize,
    /// The chunk's outputs, which are those of its last tokens.
    pub outputs: Range<usize>,
    /// How far after the newest token the chunk starts: -1 at least. Tokens after the newest are drafts.
    pub offset: isize,
    /// The last two tokens that the host knows.
    pub known: [u32; 2],
    /// The outputs of the target model's previous step that follow those, if there are any.
    pub awaited: Range<usize>,
    pub drafts: Drafts,
    /// The output of the target model's step that the first draft must equal.
    pub first_check: usize,
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub enum Drafts {
    /// A guess at the tokens after the known ones, with one for each awaited output and each draft.
    Guessed(Vec<u32>),
    /// Each of the draft model's steps with lanes draws the next draft, as this output.
    Drawn { output: usize },
}

impl Drafts {
    pub const NONE: Self = Self::Guessed(Vec::new());
}

/// How one sequence's drafts fared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The output of the newest token, and then that of each draft.
    pub outputs: Range<usize>,
    pub accepted: usize,
}

impl Verdict {
    /// `checks` holds, for each output but a sequence's last, the draft that it must equal.
    pub(crate) fn new(outputs: Range<usize>, checks: &[u32], samples: &[Sample]) -> Self {
        let checked = outputs.clone().take(outputs.len().saturating_sub(1));
        let accepted = checked.take_while(|&output| samples[output].fed_back() == checks[output]).count();
        Self { outputs, accepted }
    }

    pub fn drafts(&self) -> usize {
        self.outputs.len() - 1
    }

    /// The outputs that follow a rejected draft, whose samples mean nothing.
    pub fn void_outputs(&self) -> Range<usize> {
        self.outputs.start + self.accepted + 1..self.outputs.end
    }
}
