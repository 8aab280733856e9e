//! Turns a request's biases, penalties and bans into logit edits.

use std::collections::HashMap;

use crate::request::{Penalties, Request};
use crate::step::Edit;

/// One edit for each token that has a bias or a penalty, kept up to date as tokens are drawn.
pub struct Edits {
    penalties: Penalties,
    edits: Vec<Edit>,
    slots: HashMap<u32, Slot>,
}

struct Slot {
    index: usize,
    drawn: bool,
}

impl Edits {
    pub fn new(request: &Request) -> Self {
        let mut this = Self { penalties: request.penalties, edits: Vec::new(), slots: HashMap::new() };
        for &(token, bias) in &request.logit_bias {
            this.entry(token).0.bias = bias;
        }
        if request.penalties.repetition != 1.0 {
            for &token in &request.prompt {
                this.entry(token).0.penalty = request.penalties.repetition;
            }
        }
        this
    }

    pub fn len(&self) -> usize {
        self.edits.len()
    }

    pub fn has_penalties(&self) -> bool {
        self.penalties != Penalties::default()
    }

    pub fn record_draw(&mut self, token: u32) {
        if !self.has_penalties() {
            return;
        }
        let Penalties { repetition, presence, frequency } = self.penalties;
        let (edit, drawn) = self.entry(token);
        edit.penalty = repetition;
        edit.bias -= frequency + if *drawn { 0.0 } else { presence };
        *drawn = true;
    }

    /// Appends the edits, with the `banned` tokens ruled out.
    pub fn write(&self, mut banned: Vec<u32>, out: &mut Vec<Edit>) {
        let start = out.len();
        out.extend_from_slice(&self.edits);
        banned.sort_unstable();
        banned.dedup();
        for token in banned {
            let ban = Edit { token, penalty: 1.0, bias: f32::NEG_INFINITY };
            match self.slots.get(&token) {
                Some(slot) => out[start + slot.index] = ban,
                None => out.push(ban),
            }
        }
    }

    fn entry(&mut self, token: u32) -> (&mut Edit, &mut bool) {
        let slot = self.slots.entry(token).or_insert_with(|| {
            self.edits.push(Edit { token, penalty: 1.0, bias: 0.0 });
            Slot { index: self.edits.len() - 1, drawn: false }
        });
        (&mut self.edits[slot.index], &mut slot.drawn)
    }
}
