//! Asynchronous copies to shared memory. Each spoils its target at once, and lands only when it is waited for.

use anyhow::{Result, bail, ensure};

use super::{Action, Decoder, action, nothing};
use crate::POISON;
use crate::machine::{AsyncCopy, Machine, SHARED_WINDOW, in_block};
use crate::registers::lanes_of;
use crate::tensor_map::TensorMap;

pub fn decode(op: &mut Decoder) -> Result<Action> {
    ensure!(op.has("async"), "it is unknown");
    if op.has("bulk") {
        return bulk(op);
    }
    if op.has("mbarrier") {
        return arrive_after(op);
    }
    match op.one_of(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => action(|machine| {
            lanes_of(machine.active).for_each(|lane| machine.warp.commits[lane] += 1);
            Ok(())
        }),
        Some("wait_group") => land(Some(op.immediate(0)? as u32)),
        Some(_) => land(None),
        None => start(op),
    }
}

fn start(op: &mut Decoder) -> Result<Action> {
    ensure!([op.window(), op.window()] == [SHARED_WINDOW, 0], "it must copy from global to shared memory");
    let (to, from, count) = (op.address(0, SHARED_WINDOW)?, op.address(1, 0)?, op.immediate(2)? as usize);
    ensure!([4, 8, 16].contains(&count), "it must copy 4, 8 or 16 bytes");
    let has_length = op.count() - usize::from(op.has("L2::cache_hint")) > 3;
    let length = if has_length { op.source(3)? } else { op.constant(count as u64) };
    action(move |machine| {
        let (to, from, lengths) = (to.all(machine), from.all(machine), machine.read::<u32>(length));
        machine.each_lane(|machine, lane| {
            let (mut bytes, length) = ([0; 16], lengths[lane] as usize);
            ensure!(length <= count, "it reads {length} bytes to copy {count}");
            if length > 0 {
                ensure!(
                    from[lane].is_multiple_of(count as u64),
                    "the source is misaligned for {count} bytes"
                );
                bytes[..length].copy_from_slice(machine.global.bytes(from[lane], length)?);
            }
            machine.access(to[lane], count)?.fill(POISON);
            let group = machine.warp.commits[lane];
            machine.warp.copies.push(AsyncCopy { lane, group, to: to[lane], count, bytes });
            Ok(())
        })
    })
}

/// Hands each active lane's copies to an mbarrier, which lands them when it is waited for.
fn arrive_after(op: &mut Decoder) -> Result<Action> {
    ensure!(op.has("arrive") && op.has("noinc"), "it must count as one of the mbarrier's arrivals");
    let (window, _) = (op.window(), op.ty()?);
    let barrier = op.address(0, window)?;
    action(move |machine| {
        machine.each_lane(|machine, lane| {
            let copies = Vec::from_iter(machine.warp.copies.extract_if(.., |copy| copy.lane == lane));
            let (_, barrier) = machine.owner(barrier.get(machine))?;
            for copy in copies {
                let (block, to) = machine.owner(copy.to)?;
                block.mbarrier(barrier)?.update(0, copy.count as i64)?;
                block.start_bulk_copy(to, copy.bytes[..copy.count].to_vec(), barrier)?;
            }
            machine.block().mbarrier(barrier)?.update(1, 0)
        })
    })
}

/// Lands the active lanes' copies: all of them, or the committed ones but for the newest `pending` groups.
fn land(pending: Option<u32>) -> Result<Action> {
    action(move |machine| {
        let (mut copies, commits, active) =
            (std::mem::take(&mut machine.warp.copies), machine.warp.commits, machine.active);
        let is_due = |copy: &mut AsyncCopy| {
            active >> copy.lane & 1 == 1
                && pending.is_none_or(|newest| copy.group + newest < commits[copy.lane])
        };
        for copy in copies.extract_if(.., is_due) {
            machine.access(copy.to, copy.count)?.copy_from_slice(&copy.bytes[..copy.count]);
        }
        machine.warp.copies = copies;
        Ok(())
    })
}

fn bulk(op: &mut Decoder) -> Result<Action> {
    if op.has("prefetch") {
        op.ignore_modifiers();
        return nothing();
    }
    ensure!([op.window(), op.window()] == [SHARED_WINDOW, 0], "it must copy from global to shared memory");
    ensure!(op.has("mbarrier::complete_tx::bytes"), "it must complete an mbarrier");
    let from = op.address(1, 0)?;
    if !op.has("tensor") {
        let count = op.source(2)?;
        return deliver(op, 3, move |machine, to| {
            let (from, count) = (from.get(machine), machine.get::<u32>(count));
            ensure!(
                (to | from | u64::from(count)).is_multiple_of(16),
                "a bulk copy is misaligned for 16 bytes"
            );
            Ok(machine.global.bytes(from, count as usize)?.to_vec())
        });
    }
    op.has("tile");
    let (true, &[col, row]) = (op.has("2d"), &op.coordinates(1)?[..]) else { bail!("it must have rank 2") };
    deliver(op, 2, move |machine, to| {
        ensure!(to.is_multiple_of(128), "a box's target is misaligned for 128 bytes");
        let (map, col, row) = (from.get(machine), machine.get(col), machine.get(row));
        ensure!(map.is_multiple_of(64), "the tensor map is misaligned for 64 bytes");
        let map = TensorMap::decode(machine.bytes(map, 128)?)?;
        map.fetch(machine.global, col, row, to)
    })
}

/// Sends what `fetch` gives to one block, or with multicast to several. `barrier` is that operand's index.
fn deliver(
    op: &mut Decoder,
    barrier: usize,
    fetch: impl Fn(&mut Machine, u64) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Result<Action> {
    let ranks = if op.has("multicast::cluster") { Some(op.source(barrier + 1)?) } else { None };
    let (to, barrier) = (op.address(0, SHARED_WINDOW)?, op.address(barrier, SHARED_WINDOW)?);
    action(move |machine| {
        machine.each_lane(|machine, _| {
            let (to, barrier) = (to.get(machine), barrier.get(machine));
            let (image, (_, barrier)) = (fetch(machine, to)?, machine.owner(barrier)?);
            let targets = match ranks {
                Some(ranks) => {
                    lanes_of(machine.get::<u16>(ranks).into()).map(|rank| in_block(to, rank as u64)).collect()
                }
                None => vec![to],
            };
            targets.into_iter().try_for_each(|target| {
                let (block, to) = machine.owner(target)?;
                block.start_bulk_copy(to, image.clone(), barrier)
            })
        })
    })
}
