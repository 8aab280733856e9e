//! Scalar code without branches or calls, so that loops over it become vector code.

use std::f32::consts::LOG2_E;

use crate::simd::MulAdd;

/// How many running values a reduction keeps. It is fixed, so that every processor adds in the same order.
pub const LANES: usize = 16;

/// eˣ to about one part in 10⁷. Results too small to be normal floats are zero.
#[inline(always)]
pub fn exp(fma: MulAdd, x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2, split so that multiples of the first part are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    const LOWEST: f32 = -87.3;

    let clamped = x.clamp(LOWEST, 89.0);
    let shifted = fma.apply(clamped, LOG2_E, ROUNDER);
    let twos = shifted - ROUNDER;
    let rest = fma.apply(twos, -LN_2[1], fma.apply(twos, -LN_2[0], clamped));
    let series = TAYLOR.iter().fold(1.0 / 5040.0, |sum, &coefficient| fma.apply(sum, rest, coefficient));
    // 2¹²⁸ is no float, so the power comes in two halves.
    let twos = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    if x < LOWEST { 0.0 } else { series * power(twos >> 1) * power(twos - (twos >> 1)) }
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |x| x, |peak, x| if x > peak { x } else { peak })
}

/// Maps the values and combines them, in an order that suits vectors.
#[inline(always)]
pub fn reduce<T: Copy>(
    values: &[f32],
    identity: T,
    map: impl Fn(f32) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let (blocks, tail) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for block in blocks {
        for (lane, &x) in lanes.iter_mut().zip(block) {
            *lane = combine(*lane, map(x));
        }
    }
    for half in [LANES / 2, LANES / 4, LANES / 8, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    tail.iter().fold(lanes[0], |total, &x| combine(total, map(x)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        [MulAdd::Fused, MulAdd::Separate].into_iter().for_each(|fma| check_exp(|x| exp(fma, x)));
    }

    fn check_exp(exp: impl Fn(f32) -> f32 + Copy) {
        for x in (-87_000..88_700).map(|step| step as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2e-7, "exp({x}) is off by {error}");
        }
        assert_eq!([f32::NEG_INFINITY, -200.0, 0.0].map(exp), [0.0, 0.0, 1.0]);
        assert_eq!([88.8, f32::INFINITY].map(exp), [f32::INFINITY; 2]);
        assert!(exp(f32::NAN).is_nan());
    }
}
