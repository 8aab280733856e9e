//! Moves rows between f32 and the types that they are stored in. Bytes must be aligned for their type.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use ingot_ir::{DType, e2m1, e4m3};

use crate::vectorised;

/// Reads stored values. Integers are stored as floats.
pub fn widen(dtype: DType, stored: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F32 | DType::I32 => out.copy_from_slice(cast_slice(stored)),
        DType::F16 => cast_slice::<_, f16>(stored).convert_to_f32_slice(out),
        DType::E4M3 => vectorised!(for (out, &code) in out.iter_mut().zip(stored) {
            *out = e4m3::decode(code);
        }),
        DType::E2M1 => e2m1::unpack(stored, 0, out),
        DType::U4 => unreachable!("only weights are u4"),
        DType::BF16 => vectorised!({
            for (out, &bits) in out.iter_mut().zip(cast_slice::<_, u16>(stored)) {
                *out = f32::from_bits(u32::from(bits) << 16);
            }
        }),
    }
}

/// Stores the nearest values of the type.
pub fn narrow(dtype: DType, values: &[f32], stored: &mut [u8]) {
    match dtype {
        DType::F32 | DType::I32 => stored.copy_from_slice(cast_slice(values)),
        DType::F16 => cast_slice_mut::<_, f16>(stored).convert_from_f32_slice(values),
        DType::E4M3 => vectorised!(for (code, &value) in stored.iter_mut().zip(values) {
            *code = e4m3::encode(value);
        }),
        DType::E2M1 => e2m1::pack(values, stored),
        DType::U4 => unreachable!("only weights are u4"),
        DType::BF16 => vectorised!({
            for (bits, &value) in cast_slice_mut::<_, u16>(stored).iter_mut().zip(values) {
                *bits = (nearest_bf16(value).to_bits() >> 16) as u16;
            }
        }),
    }
}

/// [`DType::round`] for each value.
pub fn round(dtype: DType, values: &mut [f32]) {
    match dtype {
        DType::F32 | DType::I32 => {}
        DType::E4M3 | DType::E2M1 | DType::U4 => vectorised!(for value in values {
            *value = dtype.round(*value);
        }),
        DType::BF16 => vectorised!({
            for value in values {
                *value = nearest_bf16(*value);
            }
        }),
        DType::F16 => {
            let mut halves = [f16::ZERO; 128];
            for run in values.chunks_mut(halves.len()) {
                let halves = &mut halves[..run.len()];
                halves.convert_from_f32_slice(run);
                halves.convert_to_f32_slice(run);
            }
        }
    }
}

/// Ties go to even.
#[inline(always)]
fn nearest_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() { f32::NAN } else { f32::from_bits(rounded) }
}
