//! Floating-point arithmetic. Approximate instructions give the nearest value.

use anyhow::{Context, Result, bail};

use super::decoder::map;
use super::integer::outcomes;
use super::{Action, Decoder};
use crate::minifloat::Format;
use crate::registers::tabulate;

/// The instructions that every float type has. `$map!` makes an action of a function of `$T`.
macro_rules! arithmetic {
    ($op:ident, $T:ty, $map:ident) => {
        match $op.name {
            "add" => $map!(|[a, b]: [$T; 2]| a + b),
            "sub" => $map!(|[a, b]: [$T; 2]| a - b),
            "mul" => $map!(|[a, b]: [$T; 2]| a * b),
            "div" => $map!(|[a, b]: [$T; 2]| a / b),
            "fma" | "mad" => $map!(|[a, b, c]: [$T; 3]| a.mul_add(b, c)),
            "neg" => $map!(|[a]: [$T; 1]| -a),
            "abs" => $map!(|[a]: [$T; 1]| a.abs()),
            "min" => $map!(|[a, b]: [$T; 2]| if a == b {
                <$T>::from_bits(a.to_bits() | b.to_bits())
            } else {
                a.min(b)
            }),
            "max" => $map!(|[a, b]: [$T; 2]| if a == b {
                <$T>::from_bits(a.to_bits() & b.to_bits())
            } else {
                a.max(b)
            }),
            "copysign" => $map!(|[sign, a]: [$T; 2]| a.copysign(sign)),
            "rcp" => $map!(|[a]: [$T; 1]| a.recip()),
            "sqrt" => $map!(|[a]: [$T; 1]| a.sqrt()),
            "rsqrt" => $map!(|[a]: [$T; 1]| a.sqrt().recip()),
            "ex2" => $map!(|[a]: [$T; 1]| a.exp2()),
            "lg2" => $map!(|[a]: [$T; 1]| a.log2()),
            "sin" => $map!(|[a]: [$T; 1]| a.sin()),
            "cos" => $map!(|[a]: [$T; 1]| a.cos()),
            "tanh" => $map!(|[a]: [$T; 1]| a.tanh()),
            _ => bail!("it is unknown"),
        }
    };
}

pub fn decode(op: &mut Decoder, ty: &str) -> Result<Action> {
    op.one_of(&["rn", "approx", "full"]);
    match ty {
        _ if op.name == "setp" => compare(op, ty),
        "f32" => single(op),
        "f64" => double(op),
        _ => halves(op, Format::named(ty).context("its type is unknown")?),
    }
}

fn single(op: &mut Decoder) -> Result<Action> {
    let flushes = op.has("ftz");
    if let Some(direction) = op.one_of(&["rz", "rm", "rp"]) {
        let round = directed_rounding(direction);
        macro_rules! directed {
            ($function:expr) => {
                op.map(move |inputs| flush(round($function(widen(inputs, flushes))), flushes))
            };
        }
        return arithmetic!(op, f64, directed);
    }
    macro_rules! nearest {
        ($function:expr) => {
            if flushes {
                op.map(|inputs| canonical(flush($function(flush_all(inputs)), true)))
            } else {
                op.map(|inputs| canonical($function(inputs)))
            }
        };
    }
    arithmetic!(op, f32, nearest)
}

fn double(op: &mut Decoder) -> Result<Action> {
    macro_rules! plain {
        ($function:expr) => {
            op.map($function)
        };
    }
    arithmetic!(op, f64, plain)
}

/// Computes both halves of a register. For a scalar type, nothing reads the upper one.
fn halves(op: &mut Decoder, format: Format) -> Result<Action> {
    #[inline(always)]
    fn both<const N: usize>(format: Format, words: [u32; N], function: impl Fn([f64; N]) -> f64) -> u32 {
        let half = |shift: u32| {
            let inputs = tabulate(|index| format.widen(words[index] >> shift).into());
            format.narrow_f64(function(inputs)) << shift
        };
        half(0) | half(16)
    }
    macro_rules! packed {
        ($function:expr) => {
            op.map(move |words| both(format, words, $function))
        };
    }
    arithmetic!(op, f64, packed)
}

fn compare(op: &mut Decoder, ty: &str) -> Result<Action> {
    let (flushes, comparison) = (op.has("ftz"), op.kind()?);
    let if_unordered = comparison.ends_with('u') || comparison == "nan";
    let [if_less, if_equal, if_greater] = outcomes(comparison.trim_end_matches('u'))?;
    let test = move |[a, b]: [f64; 2]| {
        (a < b) & if_less
            | (a == b) & if_equal
            | (a > b) & if_greater
            | (a.is_nan() | b.is_nan()) & if_unordered
    };
    let (target, sources) = (op.target(0)?, [op.source(1)?, op.source(2)?]);
    match (ty, Format::named(ty)) {
        ("f32", _) => map(target, sources, move |inputs| test(widen(inputs, flushes))),
        ("f64", _) => map(target, sources, test),
        ("f16" | "bf16", Some(format)) => {
            map(target, sources, move |words: [u32; 2]| test(words.map(|word| format.widen(word).into())))
        }
        _ => bail!("`.{ty}` is unknown here"),
    }
}

/// Rounds as `rz`, `rm` or `rp` does.
pub fn directed_rounding(direction: &str) -> fn(f64) -> f32 {
    fn down(value: f64) -> f32 {
        if f64::from(value as f32) > value { (value as f32).next_down() } else { value as f32 }
    }
    match direction {
        "rm" => down,
        "rp" => |value| -down(-value),
        _ => |value| down(value.abs()).copysign(value as f32),
    }
}

#[inline(always)]
pub fn flush(value: f32, flushes: bool) -> f32 {
    if flushes & (value.abs() < f32::MIN_POSITIVE) { 0f32.copysign(value) } else { value }
}

#[inline(always)]
fn flush_all<const N: usize>(values: [f32; N]) -> [f32; N] {
    tabulate(|index| flush(values[index], true))
}

#[inline(always)]
fn widen<const N: usize>(values: [f32; N], flushes: bool) -> [f64; N] {
    tabulate(|index| flush(values[index], flushes).into())
}

/// A GPU's arithmetic has only one NaN.
#[inline(always)]
fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value }
}
