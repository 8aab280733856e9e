//! Barriers of warps, blocks and clusters, and mbarriers.

use anyhow::{Result, bail, ensure};

use super::{Action, Decoder, action, nothing, waiting};
use crate::block::NAMED_BARRIERS;
use crate::machine::Machine;
use crate::registers::{LANES, Register};

pub fn barrier(op: &mut Decoder) -> Result<Action> {
    if op.has("warp") {
        op.needs_members()?;
        return nothing();
    }
    op.needs_whole_warp();
    if op.has("cluster") {
        return cluster_barrier(op);
    }
    if op.has("red") {
        return reduction(op);
    }
    let (id, threads, waits) = (op.source(0)?, op.source_or(1, 0)?, !op.has("arrive"));
    waiting(move |machine| {
        let (id, threads) = named(machine, id, threads)?;
        let is_open = meet(machine, id, threads, 0);
        if !waits {
            machine.warp.awaited = None;
        }
        Ok(is_open || !waits)
    })
}

/// A barrier's number, and how many threads it waits for. Zero means all that have not ended.
fn named(machine: &mut Machine, id: Register, threads: Register) -> Result<(usize, u32)> {
    let (id, threads) = (machine.get::<u32>(id) as usize, machine.get::<u32>(threads));
    ensure!(
        id < NAMED_BARRIERS && threads.is_multiple_of(32),
        "there is no barrier {id} of {threads} threads"
    );
    Ok((id, if threads == 0 { machine.block().live_threads } else { threads }))
}

/// Arrives at a barrier unless the warp already has, and says whether it has opened.
pub fn meet(machine: &mut Machine, id: usize, threads: u32, votes: u32) -> bool {
    let barrier = &mut machine.blocks[machine.rank].barriers[id];
    let awaited = *machine.warp.awaited.get_or_insert_with(|| {
        barrier.arrived += LANES as u32;
        barrier.votes += votes;
        barrier.generation
    });
    if awaited == barrier.generation && barrier.arrived >= threads {
        (barrier.arrived, barrier.generation) = (0, awaited + 1);
        barrier.last_votes = std::mem::take(&mut barrier.votes);
    }
    machine.warp.awaited.take_if(|awaited| *awaited != barrier.generation).is_some()
}

fn reduction(op: &mut Decoder) -> Result<Action> {
    let (_, kind) = (op.ty()?, op.kind()?);
    // All hold if none fails.
    let (counts_failures, result): (bool, fn(u32) -> u32) = match kind {
        "popc" => (false, |votes| votes),
        "or" => (false, |votes| (votes > 0).into()),
        "and" => (true, |votes| (votes == 0).into()),
        other => bail!("`.{other}` is unknown here"),
    };
    let (target, id, predicate) = (op.target(0)?, op.source(1)?, op.source(op.count() - 1)?);
    let threads = if op.count() > 3 { op.source(2)? } else { op.constant(0) };
    waiting(move |machine| {
        let ((id, threads), holds) = (named(machine, id, threads)?, machine.registers.mask(predicate));
        let votes = machine.active & if counts_failures { !holds } else { holds };
        let is_open = meet(machine, id, threads, votes.count_ones());
        if is_open {
            let value = result(machine.block().barriers[id].last_votes);
            machine.write(target, &[value; LANES]);
        }
        Ok(is_open)
    })
}

fn cluster_barrier(op: &mut Decoder) -> Result<Action> {
    match op.kind()? {
        "arrive" => action(|machine| {
            machine.blocks[machine.rank].cluster_arrivals[machine.warp.index] += 1;
            Ok(())
        }),
        "wait" => waiting(|machine| {
            let own = machine.blocks[machine.rank].cluster_arrivals[machine.warp.index];
            Ok(machine.blocks.iter().flat_map(|block| &block.cluster_arrivals).all(|&other| other >= own))
        }),
        other => bail!("`.{other}` is unknown here"),
    }
}

pub fn mbarrier(op: &mut Decoder) -> Result<Action> {
    let (window, _, kind) = (op.window(), op.ty()?, op.kind()?);
    match kind {
        "init" | "expect_tx" => {
            let (address, count, inits) = (op.address(0, window)?, op.source(1)?, kind == "init");
            action(move |machine| {
                machine.each_lane(|machine, _| {
                    let count = machine.get::<u32>(count);
                    let (block, address) = machine.owner(address.get(machine))?;
                    if inits {
                        block.init_mbarrier(address, count)
                    } else {
                        block.mbarrier(address)?.update(0, count.into())
                    }
                })
            })
        }
        "arrive" => {
            let address = op.address(1, window)?;
            let (arrivals, bytes) = match op.has("expect_tx") {
                true => (op.constant(1), op.source(2)?),
                false => (op.source_or(2, 1)?, op.constant(0)),
            };
            action(move |machine| {
                machine.each_lane(|machine, _| {
                    let (arrivals, bytes) = (machine.get(arrivals), machine.get::<u32>(bytes));
                    let (block, address) = machine.owner(address.get(machine))?;
                    block.mbarrier(address)?.update(arrivals, bytes.into())
                })
            })
        }
        "try_wait" | "test_wait" if op.has("parity") => {
            let (target, address, parity) = (op.target(0)?, op.address(1, window)?, op.source(2)?);
            let suspends = kind == "try_wait";
            waiting(move |machine| {
                let (mut completed, mut all) = ([false; LANES], true);
                machine.each_lane(|machine, lane| {
                    let parity = machine.get(parity);
                    let (block, address) = machine.owner(address.get(machine))?;
                    completed[lane] = block.has_completed(address, parity)?;
                    all &= completed[lane];
                    Ok(())
                })?;
                machine.write(target, &completed);
                machine.warp.has_polled |= !all && !suspends;
                Ok(all || !suspends)
            })
        }
        other => bail!("`.{other}` is unknown here"),
    }
}
