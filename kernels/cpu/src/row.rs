//! The IR's row ops, before rounding. All but [`rope`] also take several rows, end to end.

use ingot_ir::{Binary, Reduce, Unary};

use crate::{math, vectorised};

/// An operand of [`binary`]. If it is narrower than the result, it broadcasts.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub values: &'a [f32],
    /// Whether each value covers a run of columns. Otherwise the whole operand repeats.
    pub stretches: bool,
}

pub fn unary(op: Unary, x: &[f32], out: &mut [f32]) {
    vectorised!(|fma| match op {
        Unary::Cast => out.copy_from_slice(x),
        Unary::Neg => map(x, out, |x| -x),
        Unary::Abs => map(x, out, f32::abs),
        Unary::Exp => map(
            x,
            out,
            #[inline(always)]
            |x| math::exp(fma, x)
        ),
        Unary::Sigmoid => map(
            x,
            out,
            #[inline(always)]
            |x| (1.0 + math::exp(fma, -x)).recip()
        ),
        Unary::Rsqrt => map(x, out, |x| Unary::Rsqrt.apply(x)),
        Unary::Tanh | Unary::Erf | Unary::Sin | Unary::Cos => map(x, out, |x| op.apply(x)),
    })
}

pub fn binary(op: Binary, a: Operand, b: Operand, out: &mut [f32]) {
    // Each arm makes the op a constant in its own copy of the loops.
    vectorised!(match op {
        Binary::Add => combine(a, b, out, |a, b| Binary::Add.apply(a, b)),
        Binary::Sub => combine(a, b, out, |a, b| Binary::Sub.apply(a, b)),
        Binary::Mul => combine(a, b, out, |a, b| Binary::Mul.apply(a, b)),
        Binary::Div | Binary::Quantise => combine(a, b, out, |a, b| Binary::Div.apply(a, b)),
        Binary::Max => combine(a, b, out, |a, b| Binary::Max.apply(a, b)),
    })
}

/// Reduces each of `out.len()` equal runs of `x`.
pub fn reduce(kind: Reduce, x: &[f32], out: &mut [f32]) {
    let group = x.len() / out.len();
    vectorised!({
        for (out, run) in out.iter_mut().zip(x.chunks_exact(group)) {
            *out = match kind {
                Reduce::Mean => (math::reduce(run, 0.0, f64::from, |a, b| a + b) / group as f64) as f32,
                Reduce::Peak => math::peak(run),
            };
        }
    })
}

pub fn rope(x: &[f32], cos: &[f32], sin: &[f32], head: usize, out: &mut [f32]) {
    let half = cos.len();
    out.copy_from_slice(x);
    vectorised!({
        for head in out.chunks_exact_mut(head) {
            let (first, second) = head.split_at_mut(half);
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    })
}

#[inline(always)]
fn map(x: &[f32], out: &mut [f32], apply: impl Fn(f32) -> f32) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = apply(x);
    }
}

#[inline(always)]
fn combine(a: Operand, b: Operand, out: &mut [f32], apply: impl Fn(f32, f32) -> f32) {
    if a.values.len() == out.len() {
        broadcast(a.values, b, out, apply);
    } else {
        broadcast(b.values, a, out, |b, a| apply(a, b));
    }
}

#[inline(always)]
fn broadcast(wide: &[f32], narrow: Operand, out: &mut [f32], apply: impl Fn(f32, f32) -> f32) {
    let width = narrow.values.len();
    if width == 1 || (narrow.stretches && width < wide.len()) {
        let run = wide.len() / width;
        for ((out, wide), &y) in out.chunks_exact_mut(run).zip(wide.chunks_exact(run)).zip(narrow.values) {
            map(wide, out, |x| apply(x, y));
        }
    } else {
        for (out, wide) in out.chunks_exact_mut(width).zip(wide.chunks_exact(width)) {
            for ((out, &x), &y) in out.iter_mut().zip(wide).zip(narrow.values) {
                *out = apply(x, y);
            }
        }
    }
}
