//! The 8-bit float of FP8 checkpoints: a sign, four bits of exponent and three of mantissa, with no infinity.

pub const MAX: f32 = 448.0;
pub const LEAST: f32 = LEAST_NORMAL / 8.0;

/// The columns that share a scale, where both factors of a product have several in a row.
pub const GROUP: usize = 128;

/// Stands in for a scale that would be zero.
pub const LEAST_SCALE: f32 = 1e-12;

const NAN: u8 = 0x7f;
const LEAST_NORMAL: f32 = 1.0 / 64.0;
/// The gap between the exponent biases of f32 and of this type.
const REBIAS: u32 = (127 - 7) << 23;

/// The nearest value, with ties to even. Anything beyond [`MAX`] saturates.
#[inline]
pub fn encode(value: f32) -> u8 {
    let size = value.abs().min(MAX);
    let bits = size.to_bits();
    let normal = (bits + 0x7_ffff + (bits >> 20 & 1)).wrapping_sub(REBIAS) >> 20;
    // The last bit of this sum is worth as much as the least subnormal.
    let subnormal = (size + 16384.0).to_bits();
    let code = if size < LEAST_NORMAL { subnormal } else { normal } as u8;
    if value.is_nan() { NAN } else { code | (value.to_bits() >> 24) as u8 & 0x80 }
}

#[inline]
pub fn decode(code: u8) -> f32 {
    let bits = u32::from(code & 0x7f);
    // Arithmetic on subnormal floats is slow on some processors, so these go by way of an integer.
    let size = if bits < 8 { bits as f32 * LEAST } else { f32::from_bits((bits << 20) + REBIAS) };
    if bits == u32::from(NAN) {
        f32::NAN
    } else {
        f32::from_bits(size.to_bits() | u32::from(code & 0x80) << 24)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_survives_and_ties_go_to_even() {
        assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xb8].map(decode), [1.0 / 512.0, LEAST_NORMAL, 1.0, MAX, -1.0]);
        for code in 0..0x7e {
            let (value, middle) = (decode(code), (decode(code) + decode(code + 1)) / 2.0);
            assert_eq!([value, -value].map(encode), [code, code | 0x80]);
            let around = [middle.next_down(), middle, middle.next_up()];
            assert_eq!(around.map(encode), [code, code + code % 2, code + 1]);
        }
    }

    #[test]
    fn large_values_saturate_and_nan_stays() {
        assert_eq!([465.0, f32::INFINITY, -1e30].map(encode).map(decode), [MAX, MAX, -MAX]);
        assert!(decode(encode(f32::NAN)).is_nan());
    }
}
