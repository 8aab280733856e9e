//! Moves and conversions.

use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::decoder::map;
use super::float::{directed_rounding, flush};
use super::integer::with_integer;
use super::{Action, Decoder, action};
use crate::minifloat::Format;
use crate::ptx::{Operand, type_bits};
use crate::registers::{LANES, tabulate};

pub fn mov(op: &mut Decoder) -> Result<Action> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let bits = type_bits(op.ty()?).unwrap_or_default();
    if let Operand::Name("%globaltimer" | "%clock64" | "%clock") = op.operand(1)? {
        let target = op.target(0)?;
        return action(move |machine| {
            machine.write(target, &[START.elapsed().as_nanos() as u64; LANES]);
            Ok(())
        });
    }
    let (targets, sources) = (op.targets(0)?, op.sources(1)?);
    let part_bits = bits / targets.len().max(sources.len());
    match (&targets[..], &sources[..]) {
        ([_], [_]) if bits == 64 => op.map(|[value]: [u64; 1]| value),
        (&[target], &[source]) => map(target, [source], |[value]: [u32; 1]| value),
        (&[whole], _) => action(move |machine| {
            let packed = sources.iter().rev().fold([0; LANES], |high, &source| {
                let part = machine.registers.view::<u64>(source);
                tabulate(|lane| high[lane] << part_bits | part(lane) & ((1 << part_bits) - 1))
            });
            machine.write(whole, &packed);
            Ok(())
        }),
        (_, &[whole]) => action(move |machine| {
            let packed = machine.read::<u64>(whole);
            for (index, &target) in targets.iter().enumerate() {
                machine.write(target, &tabulate(|lane| (packed[lane] >> (index * part_bits)) as u32));
            }
            Ok(())
        }),
        _ => bail!("only one side can be a list"),
    }
}

/// `cvt` also takes bytes.
macro_rules! with_any_integer {
    ($ty:expr, $T:ident => $body:expr) => {
        with_integer!($ty, $T => $body;
            "s8" => i8, "u8" => u8, "s16" => i16, "u16" => u16, "s32" => i32, "u32" => u32, "s64" => i64, "u64" => u64)
    };
}

pub fn cvt(op: &mut Decoder) -> Result<Action> {
    let (to, from) = (op.ty()?, op.ty()?);
    let is_integer = |ty: &str| ty.starts_with(['s', 'u']);
    op.has("rn");
    match (Format::named(to), Format::named(from)) {
        (Some(format), _) => narrow(op, format, to, from),
        (None, Some(format)) if to == "f32" => op.map(move |[word]: [u32; 1]| format.widen(word)),
        _ if is_integer(to) && is_integer(from) => between_integers(op, to, from),
        _ if is_integer(from) => with_any_integer!(from, T => match (to, op.one_of(&["rz", "rm", "rp"])) {
            ("f32", None) => op.map(|[value]: [T; 1]| value as f32),
            ("f32", Some(direction)) => {
                let round = directed_rounding(direction);
                op.map(move |[value]: [T; 1]| round(value as f64))
            }
            ("f64", None) => op.map(|[value]: [T; 1]| value as f64),
            _ => bail!("this rounding is unknown"),
        }),
        _ => from_float(op, to, from),
    }
}

fn between_integers(op: &mut Decoder, to: &str, from: &str) -> Result<Action> {
    if op.has("sat") {
        let (least, most) = with_any_integer!(to, T => (i128::from(T::MIN), i128::from(T::MAX)));
        return with_any_integer!(from, T => op.map(move |[a]: [T; 1]| i128::from(a).clamp(least, most) as u64));
    }
    with_any_integer!(to, R => with_any_integer!(from, T => op.map(|[value]: [T; 1]| value as R)))
}

fn from_float(op: &mut Decoder, to: &str, from: &str) -> Result<Action> {
    let (flushes, saturates, format) = (op.has("ftz"), op.has("sat"), Format::named(from));
    let is_double = from == "f64";
    let whole: fn(f64) -> f64 = match op.one_of(&["rni", "rzi", "rmi", "rpi"]) {
        Some("rni") => f64::round_ties_even,
        Some("rzi") => f64::trunc,
        Some("rmi") => f64::floor,
        Some(_) => f64::ceil,
        None => |value| value,
    };
    let read = move |raw: u64| {
        let single = format.map_or(f32::from_bits(raw as u32), |format| format.widen(raw as u32));
        whole(if is_double { f64::from_bits(raw) } else { flush(single, flushes).into() })
    };
    match to {
        "f32" if saturates => {
            op.map(move |[raw]| if read(raw) > 0.0 { read(raw).min(1.0) as f32 } else { 0.0 })
        }
        "f32" => op.map(move |[raw]| read(raw) as f32),
        "f64" if !saturates => op.map(move |[raw]| read(raw)),
        _ => with_any_integer!(to, R => op.map(move |[raw]| read(raw) as R)),
    }
}

/// To one small float, or to two, of which the first operand gives the upper.
fn narrow(op: &mut Decoder, format: Format, to: &str, from: &str) -> Result<Action> {
    let saturates = op.has("satfinite");
    ensure!(saturates || format.bits == 16, "eight-bit floats need `.satfinite`");
    let round = move |value| format.narrow(value, saturates);
    match (to.ends_with("x2"), from) {
        (true, "f32") => op.map(move |[high, low]: [f32; 2]| round(high) << format.bits | round(low)),
        (false, "f32") => op.map(move |[value]: [f32; 1]| round(value)),
        (false, "f64") => op.map(move |[value]: [f64; 1]| format.narrow_f64(value)),
        (false, _) if from.starts_with(['s', 'u']) => {
            with_any_integer!(from, T => op.map(move |[value]: [T; 1]| format.narrow_f64(value as f64)))
        }
        _ => {
            let source = Format::named(from).context("its type is unknown")?;
            let convert = move |word| round(source.widen(word));
            op.map(move |[word]: [u32; 1]| convert(word >> source.bits) << format.bits | convert(word))
        }
    }
}
