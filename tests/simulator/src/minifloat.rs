//! Floats of sixteen and eight bits, converted without branches so that a warp's lanes vectorise.

#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    pub bits: u32,
    mantissa_bits: u32,
    /// The bits of the largest finite value.
    largest: u32,
    has_infinity: bool,
}

impl Format {
    pub const BF16: Self = Self { bits: 16, mantissa_bits: 7, largest: 0x7f7f, has_infinity: true };
    pub const F16: Self = Self { bits: 16, mantissa_bits: 10, largest: 0x7bff, has_infinity: true };
    pub const E4M3: Self = Self { bits: 8, mantissa_bits: 3, largest: 0x7e, has_infinity: false };
    pub const E5M2: Self = Self { bits: 8, mantissa_bits: 2, largest: 0x7b, has_infinity: true };

    /// The format of a PTX type, or of each half of it.
    pub fn named(name: &str) -> Option<Self> {
        match name.trim_end_matches("x2") {
            "bf16" => Some(Self::BF16),
            "f16" => Some(Self::F16),
            "e4m3" => Some(Self::E4M3),
            "e5m2" => Some(Self::E5M2),
            _ => None,
        }
    }

    #[inline(always)]
    fn sign_bit(self) -> u32 {
        1 << (self.bits - 1)
    }

    /// How much greater f32's exponent bias is, in the place of f32's exponent.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (128 - (1 << (self.bits - self.mantissa_bits - 2))) << 23
    }

    /// The f32 whose last place is worth this format's smallest subnormal.
    #[inline(always)]
    fn subnormal_anchor(self) -> f32 {
        f32::from_bits(self.rebias() + ((24 - self.mantissa_bits) << 23))
    }

    /// Reads the low bits of `word`.
    #[inline(always)]
    pub fn widen(self, word: u32) -> f32 {
        if self == Self::BF16 {
            return f32::from_bits(word << 16);
        }
        let (magnitude, anchor) = (word & (self.sign_bit() - 1), self.subnormal_anchor());
        let subnormal = (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits();
        let normal = (magnitude << (23 - self.mantissa_bits)) + self.rebias();
        let finite = if magnitude < 1 << self.mantissa_bits { subnormal } else { normal };
        let special =
            if self.has_infinity & (magnitude == self.largest + 1) { f32::INFINITY } else { f32::NAN };
        let unsigned = if magnitude > self.largest { special.to_bits() } else { finite };
        f32::from_bits(unsigned | (word & self.sign_bit()) << (32 - self.bits))
    }

    /// Rounds to the nearest, and ties to even. If it `saturates`, overflow gives the largest finite value.
    #[inline(always)]
    pub fn narrow(self, value: f32, saturates: bool) -> u32 {
        let (magnitude, anchor) = (value.abs().to_bits(), self.subnormal_anchor());
        let dropped = 23 - self.mantissa_bits;
        let subnormal = (value.abs() + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let nudge = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
        let normal = (magnitude + nudge).wrapping_sub(self.rebias()) >> dropped;
        let rounded = if magnitude < self.rebias() + (1 << 23) { subnormal } else { normal };
        let sign = (value.to_bits() >> (32 - self.bits)) & self.sign_bit();
        let bits = sign | rounded.min(self.largest + u32::from(!saturates));
        if value.is_nan() { self.sign_bit() - 1 } else { bits }
    }

    /// Goes through an f32 that is rounded to odd, so that rounding twice does no harm.
    #[inline(always)]
    pub fn narrow_f64(self, value: f64) -> u32 {
        let near = value as f32;
        let truncated = near.to_bits() - u32::from(f64::from(near).abs() > value.abs());
        self.narrow(f32::from_bits(truncated | u32::from(f64::from(near) != value)), false)
    }
}
