//! Instructions that pass values between a warp's lanes.

use anyhow::{Result, bail, ensure};

use super::{Action, Decoder, action};
use crate::machine::Machine;
use crate::registers::{LANES, Lanes, Register, lanes_of, tabulate};

pub fn decode(op: &mut Decoder) -> Result<Action> {
    match op.name {
        "shfl" => shuffle(op),
        "activemask" => {
            let (_, target) = (op.ty()?, op.target(0)?);
            action(move |machine| {
                machine.write(target, &[machine.active; LANES]);
                Ok(())
            })
        }
        "elect" => {
            let (members, [leader, is_leader]) = (op.needs_members()?, value_and_predicate(op)?);
            action(move |machine| {
                let leaders = groups(machine, members)?.map(u32::trailing_zeros);
                machine.write(leader, &leaders);
                machine.write(is_leader, &tabulate(|lane| leaders[lane] as usize == lane));
                Ok(())
            })
        }
        _ => combine(op),
    }
}

/// The targets of `value|predicate`, where the second is optional.
fn value_and_predicate(op: &mut Decoder) -> Result<[Register; 2]> {
    let targets = op.targets(0)?;
    Ok([targets[0], targets.get(1).copied().unwrap_or(Register::UNWANTED)])
}

/// The lanes that each lane works with.
fn groups(machine: &Machine, members: Register) -> Result<Lanes<u32>> {
    let members = machine.read::<u32>(members);
    let named = (0..LANES).fold(0, |named, lane| named | members[lane] & 1 << lane);
    ensure!(machine.active & !named == 0, "lanes {:#x} are not in their own masks", machine.active & !named);
    Ok(tabulate(|lane| members[lane] & machine.active))
}

fn shuffle(op: &mut Decoder) -> Result<Action> {
    let (_, members, [target, in_range]) = (op.ty()?, op.needs_members()?, value_and_predicate(op)?);
    let (value, step, bounds, mode) = (op.source(1)?, op.source(2)?, op.source(3)?, op.kind()?);
    let Some(mode) = ["up", "down", "bfly", "idx"].iter().position(|&known| known == mode) else {
        bail!("`.{mode}` is unknown here");
    };
    action(move |machine| {
        let (groups, values) = (groups(machine, members)?, machine.read::<u32>(value));
        let (steps, bounds) = (machine.read::<i32>(step), machine.read::<i32>(bounds));
        let picks: Lanes<(usize, bool)> = tabulate(|own| {
            let (lane, step, segment) = (own as i32, steps[own] & 31, bounds[own] >> 8 & 31);
            let limit = lane & segment | bounds[own] & 31 & !segment;
            let source = [lane - step, lane + step, lane ^ step, lane & segment | step & !segment][mode];
            let is_valid = if mode == 0 { source >= limit } else { source <= limit };
            (if is_valid { source as usize % LANES } else { own }, is_valid)
        });
        // What a lane outside the group gives is undefined.
        let pick = |lane: usize| {
            if groups[lane] >> picks[lane].0 & 1 == 1 { values[picks[lane].0] } else { u32::MAX }
        };
        machine.write(target, &tabulate(pick));
        machine.write(in_range, &tabulate(|lane| picks[lane].1));
        Ok(())
    })
}

/// Takes the total so far, a lane, its value, and the value of the lane that the total is for.
type Step = fn(u32, usize, u64, u64) -> u32;

/// `vote`, `match` and `redux`, which fold the group's values.
fn combine(op: &mut Decoder) -> Result<Action> {
    let (ty, members, target, source) = (op.ty()?, op.needs_members()?, op.target(0)?, op.source(1)?);
    let (identity, step): (u32, Step) = match (op.name, op.kind()?, ty) {
        ("vote", "ballot", _) => (0, |total, lane, value, _| total | (value as u32 & 1) << lane),
        ("match", "any", _) => (0, |total, lane, value, own| total | u32::from(value == own) << lane),
        ("vote", "all", _) | ("redux", "and", _) => (!0, |total, _, value, _| total & value as u32),
        ("vote", "any", _) | ("redux", "or", _) => (0, |total, _, value, _| total | value as u32),
        ("redux", "xor", _) => (0, |total, _, value, _| total ^ value as u32),
        ("redux", "add", _) => (0, |total, _, value, _| total.wrapping_add(value as u32)),
        ("redux", "min", "u32") => (!0, |total, _, value, _| total.min(value as u32)),
        ("redux", "max", "u32") => (0, |total, _, value, _| total.max(value as u32)),
        ("redux", "min", "s32") => (!0 >> 1, |total, _, value, _| (total as i32).min(value as i32) as u32),
        ("redux", "max", "s32") => (1 << 31, |total, _, value, _| (total as i32).max(value as i32) as u32),
        (_, other, _) => bail!("`.{other}` is unknown here"),
    };
    let is_personal = op.name == "match";
    action(move |machine| {
        let (groups, values, mut totals) =
            (groups(machine, members)?, machine.read::<u64>(source), [0; LANES]);
        for own in lanes_of(machine.active) {
            let leader = groups[own].trailing_zeros() as usize;
            totals[own] = match leader < own && !is_personal {
                true => totals[leader],
                false => lanes_of(groups[own])
                    .fold(identity, |total, lane| step(total, lane, values[lane], values[own])),
            };
        }
        machine.write(target, &totals);
        Ok(())
    })
}
