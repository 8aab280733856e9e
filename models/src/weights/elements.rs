//! Elements as little-endian bytes, at any alignment.

use half::{bf16, f16};
use ingot_ir::{DType, e2m1, e4m3};

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    fn each<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().copied().map(decode).collect()
    }
    match dtype {
        DType::F32 => each(bytes, f32::from_le_bytes),
        DType::BF16 => each(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        DType::F16 => each(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
        DType::I32 => each(bytes, |bytes| i32::from_le_bytes(bytes) as f32),
        DType::E4M3 => each(bytes, |[code]| e4m3::decode(code)),
        DType::E2M1 => {
            let mut values = vec![0.0; 2 * bytes.len()];
            e2m1::unpack(bytes, 0, &mut values);
            values
        }
        DType::U4 => {
            let codes =
                |&word| DType::NIBBLES.map(|nibble| (u32::from_le_bytes(word) >> (4 * nibble) & 15) as f32);
            bytes.as_chunks().0.iter().flat_map(codes).collect()
        }
    }
}

pub fn encode(dtype: DType, values: &[f32], into: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], into: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
        for (bytes, &value) in into.as_chunks_mut().0.iter_mut().zip(values) {
            *bytes = encode(value);
        }
    }
    match dtype {
        DType::F32 => each(values, into, f32::to_le_bytes),
        DType::BF16 => each(values, into, |value| bf16::from_f32(value).to_le_bytes()),
        DType::F16 => each(values, into, |value| f16::from_f32(value).to_le_bytes()),
        DType::I32 => each(values, into, |value| (value as i32).to_le_bytes()),
        DType::E4M3 => each(values, into, |value| [e4m3::encode(value)]),
        DType::E2M1 => e2m1::pack(values, into),
        DType::U4 => {
            for (word, codes) in into.as_chunks_mut().0.iter_mut().zip(values.chunks(8)) {
                let placed = |(&code, nibble): (&f32, usize)| (dtype.round(code) as u32) << (4 * nibble);
                *word = codes.iter().zip(DType::NIBBLES).map(placed).sum::<u32>().to_le_bytes();
            }
        }
    }
}
