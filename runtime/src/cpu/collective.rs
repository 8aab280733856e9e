//! Runs a collective on the rows that a step really has.

use anyhow::Result;
use ingot_ir::parallel::{Collective, Exchange};

use super::frame::Frame;
use crate::ranks::{Peer, add_up, arena_offsets};

pub fn run(Exchange { collective, ranks, operand }: Exchange, frame: Frame, peer: &Peer) -> Result<()> {
    let (from, to) = arena_offsets(frame.call)?;
    let (arena, row_bytes) = (&frame.memory.arena, operand.row_bytes());
    let bytes = frame.batch.rows(operand.rows) * row_bytes;
    let parts = peer.exchange(arena.get(from..from + bytes))?;
    // SAFETY: a result overlaps no other operand, and none of this rank's other threads is at work.
    let result = |bytes: usize| unsafe { arena.claim::<u8>(to..to + bytes) };
    match collective {
        Collective::AllReduce => add_up(operand.dtype, &parts, result(bytes)),
        Collective::AllGather => {
            for (index, run) in result(ranks * bytes).chunks_mut(row_bytes).enumerate() {
                run.copy_from_slice(&parts[index % ranks][index / ranks * row_bytes..][..row_bytes]);
            }
        }
    }
    Ok(())
}
