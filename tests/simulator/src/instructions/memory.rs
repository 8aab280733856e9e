//! Loads, stores and atomics.

use anyhow::{Result, bail};

use super::decoder::Address;
use super::integer::with_integer;
use super::{Action, Decoder, action};
use crate::machine::{in_block, is_local};
use crate::registers::{LANES, Register, Value};

/// Evaluates `$body` with `$T` as an element's type and `$N` as the number of `$registers`.
macro_rules! with_vector {
    ($ty:expr, $registers:ident, $T:ident => $body:expr) => {
        with_integer!($ty, $T => match $registers[..] {
            [a] => { let $registers = [a]; $body }
            [a, b] => { let $registers = [a, b]; $body }
            [a, b, c, d] => { let $registers = [a, b, c, d]; $body }
            _ => bail!("a vector has two or four elements"),
        };
        "s8" => i8, "u8" | "b8" => u8, "s16" => i16, "u16" | "b16" => u16, "s32" => i32,
        "u32" | "b32" | "f32" => u32, "s64" | "u64" | "b64" | "f64" => u64)
    };
}

#[inline(always)]
fn from_bytes<T: Value>(bytes: &[u8]) -> T {
    let mut raw = [0; 8];
    raw[..bytes.len()].copy_from_slice(bytes);
    T::from_raw(u64::from_le_bytes(raw))
}

#[inline(always)]
fn to_bytes<T: Value>(value: T, bytes: &mut [u8]) {
    bytes.copy_from_slice(&value.raw().to_le_bytes()[..bytes.len()]);
}

pub fn load(op: &mut Decoder) -> Result<Action> {
    let (window, polls) = (op.window(), op.one_of(&["volatile", "relaxed", "acquire"]).is_some());
    let (targets, from) = (op.targets(0)?, op.address(1, window)?);
    op.one_of(&["v2", "v4"]);
    with_vector!(op.ty()?, targets, T => load_vector::<T, _>(targets, from, polls))
}

fn load_vector<T: Value, const N: usize>(
    targets: [Register; N],
    from: Address,
    polls: bool,
) -> Result<Action> {
    action(move |machine| {
        let (addresses, size) = (from.all(machine), size_of::<T>());
        let mut values = [[T::default(); LANES]; N];
        let first = addresses[machine.current_lane()];
        if addresses == [first; LANES] && !is_local(first) {
            let bytes = machine.access(first, N * size)?;
            values = std::array::from_fn(|index| [from_bytes(&bytes[index * size..][..size]); LANES]);
        } else {
            machine.access_all(&addresses, N * size, |lane, bytes| {
                (0..N).for_each(|index| values[index][lane] = from_bytes(&bytes[index * size..][..size]));
            })?;
        }
        targets.iter().zip(&values).for_each(|(&target, values)| machine.write(target, values));
        machine.warp.has_polled |= polls;
        Ok(())
    })
}

pub fn store(op: &mut Decoder) -> Result<Action> {
    let window = op.window();
    let (to, sources) = (op.address(0, window)?, op.sources(1)?);
    op.one_of(&["v2", "v4"]);
    op.one_of(&["wb", "wt"]);
    with_vector!(op.ty()?, sources, T => store_vector::<T, _>(to, sources))
}

fn store_vector<T: Value, const N: usize>(to: Address, sources: [Register; N]) -> Result<Action> {
    action(move |machine| {
        let (addresses, size) = (to.all(machine), size_of::<T>());
        let values = sources.map(|source| machine.read::<T>(source));
        machine.access_all(&addresses, N * size, |lane, bytes| {
            (0..N).for_each(|index| to_bytes(values[index][lane], &mut bytes[index * size..][..size]));
        })
    })
}

pub fn atomic(op: &mut Decoder) -> Result<Action> {
    let (window, ty, kind) = (op.window(), op.ty()?, op.kind()?);
    match (kind, ty) {
        ("add", "f32") => modify::<f32>(op, window, kind, |old, value, _| old + value),
        ("add", "f64") => modify::<f64>(op, window, kind, |old, value, _| old + value),
        (_, "f32" | "f64") => bail!("floats can only be added"),
        _ => with_integer!(ty, T => modify::<T>(op, window, kind, match kind {
            "add" => |old, value, _| old.wrapping_add(value),
            "min" => |old, value, _| old.min(value),
            "max" => |old, value, _| old.max(value),
            "and" => |old, value, _| old & value,
            "or" => |old, value, _| old | value,
            "xor" => |old, value, _| old ^ value,
            "exch" => |_, value, _| value,
            "cas" => |old, expected, value| if old == expected { value } else { old },
            "inc" => |old, most, _| if old >= most { 0 } else { old + 1 },
            "dec" => |old, most, _| if old == 0 || old > most { most } else { old - 1 },
            other => bail!("`.{other}` is unknown here"),
        })),
    }
}

fn modify<T: Value>(op: &mut Decoder, window: u64, kind: &str, update: fn(T, T, T) -> T) -> Result<Action> {
    let target = if op.name == "atom" { Some(op.target(0)?) } else { None };
    let first = usize::from(target.is_some());
    // A loop of atomics that change nothing is polling, unless it is a reduction.
    let can_poll = target.is_some() && !["min", "max"].contains(&kind);
    let (address, b, c) = (op.address(first, window)?, op.source(first + 1)?, op.source_or(first + 2, 0)?);
    action(move |machine| {
        let mut olds = [T::default(); LANES];
        machine.each_lane(|machine, lane| {
            let (b, c) = (machine.get(b), machine.get(c));
            let bytes = machine.access(address.get(machine), size_of::<T>())?;
            olds[lane] = from_bytes(bytes);
            let new = update(olds[lane], b, c);
            to_bytes(new, bytes);
            machine.warp.has_polled |= can_poll && new.raw() == olds[lane].raw();
            Ok(())
        })?;
        target.inspect(|&target| machine.write(target, &olds));
        Ok(())
    })
}

/// `cvta` and `mapa`.
pub fn map_address(op: &mut Decoder) -> Result<Action> {
    let (name, window, _) = (op.name, op.window(), op.ty()?);
    match name {
        "mapa" => op.map(|[address, rank]: [u64; 2]| in_block(address, rank)),
        _ if op.has("to") => op.map(move |[address]: [u64; 1]| address & !window),
        _ => op.map(move |[address]: [u64; 1]| address | window),
    }
}
