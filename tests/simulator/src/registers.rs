//! A warp's registers, as rows of one word for each lane.

use std::array::from_fn;

pub const LANES: usize = 32;
pub type Lanes<T> = [T; LANES];

/// The rows of a value's two words. A narrow register's high word is [`ZERO`].
#[derive(Clone, Copy)]
pub struct Register {
    pub low: u32,
    pub high: u32,
}

pub const ZERO: u32 = 0;
/// Takes the results that nothing wants.
pub const SINK: u32 = 1;

impl Register {
    pub const UNWANTED: Self = Self { low: SINK, high: ZERO };

    pub fn is_wide(self) -> bool {
        self.high != ZERO
    }
}

/// A type narrower than its register ignores the bits above it. A predicate is the lowest bit.
pub trait Value: Copy + Default + 'static {
    fn from_raw(raw: u64) -> Self;
    fn raw(self) -> u64;
}

macro_rules! values {
    ($($ty:ty),* => |$raw:ident| $from:expr, |$value:ident| $into:expr) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn from_raw($raw: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn raw(self) -> u64 {
                let $value = self;
                $into
            }
        }
    )*};
}
values!(u8, i8, u16, i16, u32, i32, u64, i64 => |raw| raw as _, |value| value as _);
values!(f32 => |raw| f32::from_bits(raw as u32), |value| value.to_bits().into());
values!(f64 => |raw| f64::from_bits(raw), |value| value.to_bits());
values!(bool => |raw| raw & 1 == 1, |value| value.into());

/// The lanes whose bits are set.
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % LANES)?;
        mask &= mask - 1;
        Some(lane)
    })
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Row(Lanes<u32>);

#[derive(Clone)]
pub struct Registers(Vec<Row>);

impl Registers {
    pub fn poisoned(rows: usize) -> Self {
        let mut rows = vec![Row([u32::MAX; LANES]); rows];
        rows[ZERO as usize] = Row([0; LANES]);
        Self(rows)
    }

    /// Gives each lane's value, without copying them.
    #[inline(always)]
    pub fn view<T: Value>(&self, register: Register) -> impl Fn(usize) -> T {
        let low = &self.0[register.low as usize].0;
        let high = if size_of::<T>() == 8 { &self.0[register.high as usize].0 } else { low };
        |lane| T::from_raw(u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, register: Register) -> Lanes<T> {
        tabulate(self.view(register))
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, predicate: Register) -> u32 {
        let row = &self.0[predicate.low as usize].0;
        (0..LANES).fold(0, |mask, lane| mask | (row[lane] & 1) << lane)
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, register: Register, mask: u32, values: &Lanes<T>) {
        self.write_row(register.low, mask, tabulate(|lane| values[lane].raw() as u32));
        if register.is_wide() {
            self.write_row(register.high, mask, tabulate(|lane| (values[lane].raw() >> 32) as u32));
        }
    }

    #[inline(always)]
    fn write_row(&mut self, row: u32, mask: u32, words: Lanes<u32>) {
        let row = &mut self.0[row as usize].0;
        if mask == u32::MAX { *row = words } else { blend(row, mask, &words) }
    }
}

#[inline(never)]
fn blend(row: &mut Lanes<u32>, mask: u32, words: &Lanes<u32>) {
    let chosen: Lanes<u32> = from_fn(|lane| (mask >> lane & 1).wrapping_neg());
    *row = tabulate(|lane| words[lane] & chosen[lane] | row[lane] & !chosen[lane]);
}

/// Like [`from_fn`], but always inlined, without which it would not vectorise.
#[inline(always)]
pub fn tabulate<T: Copy + Default, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut values = [T::default(); N];
    for (index, value) in values.iter_mut().enumerate() {
        *value = element(index);
    }
    values
}
