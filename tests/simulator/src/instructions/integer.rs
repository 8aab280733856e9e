//! Integers, bits and predicates.

use anyhow::{Context, Result, bail};

use super::decoder::map;
use super::{Action, Decoder};
use crate::registers::Value;

/// Evaluates `$body` with `$T` as the Rust type that has a PTX type's bits.
macro_rules! with_integer {
    ($ty:expr, $T:ident => $body:expr) => {
        with_integer!($ty, $T => $body;
            "s16" => i16, "u16" | "b16" => u16, "s32" => i32, "u32" | "b32" | "f32" | "pred" => u32,
            "s64" => i64, "u64" | "b64" | "f64" => u64)
    };
    ($ty:expr, $T:ident => $body:expr; $($names:pat => $rust:ty),*) => {
        match $ty {
            $($names => {
                type $T = $rust;
                $body
            })*
            other => anyhow::bail!("`.{other}` is unknown here"),
        }
    };
}
pub(super) use with_integer;

pub fn decode(op: &mut Decoder, ty: &str) -> Result<Action> {
    let name = op.name;
    match (name, ty) {
        ("prmt", "b32") => op.map(|[low, high, selector]: [u32; 3]| permute(low, high, selector)),
        ("lop3", "b32") => op.map(|[a, b, c, table]: [u32; 4]| look_up(a, b, c, table)),
        ("shf", "b32") => funnel_shift(op),
        ("setp", _) => compare(op, ty),
        ("mul" | "mad", _) => multiply(op, ty),
        _ => with_integer!(ty, T => match name {
            "add" => op.map(|[a, b]: [T; 2]| a.wrapping_add(b)),
            "sub" => op.map(|[a, b]: [T; 2]| a.wrapping_sub(b)),
            "div" => op.map(|[a, b]: [T; 2]| a.checked_div(b).unwrap_or(!0)),
            "rem" => op.map(|[a, b]: [T; 2]| a.checked_rem(b).unwrap_or(!0)),
            "min" => op.map(|[a, b]: [T; 2]| a.min(b)),
            "max" => op.map(|[a, b]: [T; 2]| a.max(b)),
            "neg" => op.map(|[a]: [T; 1]| a.wrapping_neg()),
            "abs" => op.map(|[a]: [T; 1]| a.max(a.wrapping_neg())),
            "and" => op.map(|[a, b]: [T; 2]| a & b),
            "or" => op.map(|[a, b]: [T; 2]| a | b),
            "xor" => op.map(|[a, b]: [T; 2]| a ^ b),
            "not" => op.map(|[a]: [T; 1]| !a),
            "shl" => op.map(|[a, by]: [T; 2]| a.unbounded_shl(by.raw() as u32)),
            "shr" => op.map(|[a, by]: [T; 2]| a.unbounded_shr(by.raw() as u32)),
            "selp" => op.map(|[a, b, predicate]: [T; 3]| if predicate & 1 == 1 { a } else { b }),
            "popc" => op.map(|[a]: [T; 1]| a.count_ones()),
            "clz" => op.map(|[a]: [T; 1]| a.leading_zeros()),
            "brev" => op.map(|[a]: [T; 1]| a.reverse_bits()),
            "bfind" if ty.starts_with('u') && op.has("shiftamt") => {
                op.map(|[a]: [T; 1]| if a == 0 { u32::MAX } else { a.leading_zeros() })
            }
            "bfind" if ty.starts_with('u') => op.map(|[a]: [T; 1]| a.checked_ilog2().unwrap_or(u32::MAX)),
            "bfe" => op.map(|[a, start, length]: [T; 3]| {
                let unused = T::BITS.saturating_sub(length.raw() as u32 & 0xff);
                a.unbounded_shr(start.raw() as u32 & 0xff).unbounded_shl(unused).unbounded_shr(unused)
            }),
            "bfi" => op.map(|[field, into, start, length]: [T; 4]| {
                let (start, ones): (u32, T) = (start.raw() as u32 & 0xff, !0);
                let mask = (!ones.unbounded_shl(length.raw() as u32 & 0xff)).unbounded_shl(start);
                into & !mask | field.unbounded_shl(start) & mask
            }),
            _ => bail!("it is unknown"),
        }),
    }
}

fn multiply(op: &mut Decoder, ty: &str) -> Result<Action> {
    let (target, sources) = (op.target(0)?, [op.source(1)?, op.source(2)?, op.source_or(3, 0)?]);
    with_integer!(ty, T => match op.kind()? {
        "lo" => map(target, sources, |[a, b, c]: [T; 3]| a.wrapping_mul(b).wrapping_add(c)),
        "hi" => map(target, sources, |[a, b, c]: [T; 3]| {
            ((i128::from(a).wrapping_mul(b.into()) >> T::BITS) as T).wrapping_add(c)
        }),
        "wide" => map(target, sources, |[a, b, c]: [u64; 3]| {
            T::from_raw(a).raw().wrapping_mul(T::from_raw(b).raw()).wrapping_add(c)
        }),
        other => bail!("`.{other}` is unknown here"),
    })
}

fn compare(op: &mut Decoder, ty: &str) -> Result<Action> {
    let [if_less, if_equal, if_greater] = outcomes(op.kind()?)?;
    with_integer!(ty, T => op.map(move |[a, b]: [T; 2]| {
        (a < b) & if_less | (a == b) & if_equal | (a > b) & if_greater
    }))
}

/// What a comparison gives for less, for equal and for greater.
pub fn outcomes(comparison: &str) -> Result<[bool; 3]> {
    Ok(match comparison {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        other => bail!("`.{other}` is not a comparison"),
    })
}

fn funnel_shift(op: &mut Decoder) -> Result<Action> {
    let is_left = op.one_of(&["l", "r"]).context("it has no direction")? == "l";
    let wraps = op.one_of(&["wrap", "clamp"]) == Some("wrap");
    op.map(move |[low, high, by]: [u32; 3]| {
        let (both, by) = (u64::from(high) << 32 | u64::from(low), if wraps { by % 32 } else { by.min(32) });
        (both >> if is_left { 32 - by } else { by }) as u32
    })
}

/// Each nibble of the selector picks one of eight bytes, or with its high bit, that byte's sign.
#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    (0..4).fold(0, |word, index| {
        let nibble = selector >> (4 * index);
        let byte = (if nibble & 4 == 0 { low } else { high } >> (8 * (nibble & 3))) & 0xff;
        word | if nibble & 8 == 0 { byte } else { (byte >> 7) * 0xff } << (8 * index)
    })
}

/// Each bit of the result is the table's bit that those of `a`, `b` and `c` number.
#[inline(always)]
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let spread = |bits: u32, place: u32| (bits >> place & 1).wrapping_neg();
    (0..8).fold(0, |word, entry| {
        word | spread(table, entry)
            & !(a ^ spread(entry, 2))
            & !(b ^ spread(entry, 1))
            & !(c ^ spread(entry, 0))
    })
}
