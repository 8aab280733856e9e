//! The 4-bit float of NVFP4: a sign, two bits of exponent and one of mantissa, with no infinity and no NaN.

pub const MAX: f32 = 6.0;

/// The columns that share a scale in NVFP4.
pub const GROUP: usize = 16;

const SIZES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, MAX];
const SIGN: u8 = 8;

/// The nearest value, with ties to even. Anything beyond [`MAX`] saturates, and so does a NaN.
#[inline]
pub fn encode(value: f32) -> u8 {
    let size = value.abs().min(MAX);
    // The code grows with the size along three lines, each less steep than the last.
    let lines = [(2.0, 0), (1.0, 2), (0.5, 4)];
    let [a, b, c] = lines.map(|(slope, start)| (size * slope).round_ties_even() as u8 + start);
    a.min(b).min(c) | if value.is_sign_negative() { SIGN } else { 0 }
}

#[inline]
pub fn decode(code: u8) -> f32 {
    let size = SIZES[usize::from(code % SIGN)];
    if code & SIGN == 0 { size } else { -size }
}

/// Stores two values a byte, the first in its low half.
pub fn pack(values: &[f32], bytes: &mut [u8]) {
    for (byte, &[low, high]) in bytes.iter_mut().zip(values.as_chunks().0) {
        *byte = encode(low) | encode(high) << 4;
    }
}

/// Reads what [`pack`] stored, from value `first` on.
pub fn unpack(bytes: &[u8], first: usize, values: &mut [f32]) {
    for (index, value) in (first..).zip(values) {
        *value = decode(bytes[index / 2] >> (index % 2 * 4));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_survives_and_ties_go_to_even() {
        for code in 0..7 {
            let (value, middle) = (decode(code), (decode(code) + decode(code + 1)) / 2.0);
            assert_eq!([value, -value].map(encode), [code, code | SIGN]);
            let around = [middle.next_down(), middle, middle.next_up()];
            assert_eq!(around.map(encode), [code, code + code % 2, code + 1]);
        }
    }

    #[test]
    fn large_values_saturate_and_the_first_of_a_pair_lies_low() {
        let (mut bytes, mut values) = ([0; 2], [0.0; 3]);
        pack(&[0.5, -7.0, f32::INFINITY, 2.9], &mut bytes);
        assert_eq!(bytes, [0xf1, 0x57]);
        unpack(&bytes, 1, &mut values);
        assert_eq!(values, [-MAX, MAX, 3.0]);
    }
}
