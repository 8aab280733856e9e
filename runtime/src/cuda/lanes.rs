//! Recasts a step with lanes as the kernel that settles them expects it.

use std::array;

use ingot_kernels::speculation as device;

use crate::speculation::{Drafts, Lane, MAX_DRAFTS};
use crate::step::{Chunk, Step, draw_key};

const _: () = assert!(MAX_DRAFTS == device::MAX_DRAFTS);

/// Makes each token of a lane a chunk of its own, since only decode items can grow. All stay at
/// the lane's earliest position, so no shared prefix can reach keys that the step has yet to write.
pub fn with_lanes_split(step: &Step) -> Step {
    let mut lanes = step.lanes.iter().peekable();
    let mut chunks = Vec::with_capacity(step.tokens.len());
    for (index, chunk) in step.chunks.iter().enumerate() {
        match lanes.next_if(|lane| lane.chunk == index) {
            Some(_) => {
                chunks.extend(chunk.rows.clone().map(|row| Chunk { rows: row..row + 1, ..chunk.clone() }))
            }
            None => chunks.push(chunk.clone()),
        }
    }
    Step {
        bucket: step.bucket,
        tokens: step.tokens.clone(),
        chunks,
        long_rows: step.long_rows.clone(),
        pages: step.pages.clone(),
        outputs: step.outputs.clone(),
        edits: step.edits.clone(),
        masks: step.masks.clone(),
        ..Step::default()
    }
}

pub fn pack(lane: &Lane, step: &Step) -> device::Lane {
    let chunk = &step.chunks[lane.chunk];
    let (guess, drafted) = match &lane.drafts {
        Drafts::Guessed(guess) => (guess.as_slice(), -1),
        &Drafts::Drawn { output } => (&[][..], output as i32),
    };
    let first_drawn = chunk.position + chunk.rows.len() - lane.outputs.len() + 1;
    device::Lane {
        row: chunk.rows.start as u32,
        rows: chunk.rows.len() as u32,
        pages: chunk.pages.start as u32,
        position: chunk.position as u32,
        first_output: lane.outputs.start as u32,
        outputs: lane.outputs.len() as u32,
        offset: lane.offset as i32,
        first_awaited: lane.awaited.start as u32,
        awaited: lane.awaited.len() as u32,
        first_check: lane.first_check as u32,
        drafted,
        known: lane.known,
        guess: array::from_fn(|index| guess.get(index).copied().unwrap_or(0)),
        keys: array::from_fn(|index| draw_key(lane.seed, first_drawn + index)),
    }
}
