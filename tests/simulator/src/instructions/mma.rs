//! Tensor cores.
//!
//! Whatever its type, a product is eight words deep, and both factors pack their elements into words alike.
//! With g = lane / 4 and t = lane % 4, a lane holds
//! - of the left factor, word t of rows g and g + 8, then word t + 4 of each;
//! - of the right factor, words t and t + 4 of column g;
//! - of the sums, columns 2t and 2t + 1 of row g, then of row g + 8.

use anyhow::{Context, Result, bail, ensure};

use super::{Action, Decoder, action};
use crate::machine::Machine;
use crate::minifloat::Format;
use crate::registers::{Lanes, Register, tabulate};

/// Eight rows of the left factor or columns of the right, of eight words each.
pub type Words = [u32; 64];

/// Sixteen rows, by an element's place in its word, then by word, then by row.
pub struct Left([[[f32; 16]; 8]; 4]);

/// One element of each word. The match gives each common format code of its own.
#[inline(always)]
fn widen(format: Format, words: &Words, place: usize) -> [f32; 64] {
    let shift = place as u32 * format.bits;
    match format {
        Format::BF16 => tabulate(|index| Format::BF16.widen(words[index] >> shift)),
        _ => tabulate(|index| format.widen(words[index] >> shift)),
    }
}

impl Left {
    pub fn new(format: Format, halves: [Words; 2]) -> Self {
        let mut left = Self([[[0.0; 16]; 8]; 4]);
        for (half, words) in halves.iter().enumerate() {
            let by_word = tabulate(|index| words[index % 8 * 8 + index / 8]);
            for place in 0..32 / format.bits as usize {
                let values = widen(format, &by_word, place);
                for (rows, values) in left.0[place].iter_mut().zip(values.as_chunks::<8>().0) {
                    rows[8 * half..][..8].copy_from_slice(values);
                }
            }
        }
        left
    }

    pub fn from_fragments(machine: &Machine, format: Format, a: [Register; 4]) -> Self {
        Self::new(format, [words(machine, a[0], a[2]), words(machine, a[1], a[3])])
    }

    /// The four fragments of its product with eight columns.
    #[inline(never)]
    pub fn times(&self, format: Format, right: &Words) -> [Lanes<f32>; 4] {
        let mut sums = [[0f32; 16]; 8];
        for (place, left) in self.0.iter().enumerate().take(32 / format.bits as usize) {
            let right = widen(format, right, place);
            // Four columns at a time are as many sums as the CPU's registers hold.
            for (sums, columns) in sums.as_chunks_mut::<4>().0.iter_mut().zip(right.as_chunks::<32>().0) {
                add_products(sums, left, columns);
            }
        }
        tabulate(|index| tabulate(|lane| sums[lane % 4 * 2 + index % 2][lane / 4 + index / 2 * 8]))
    }
}

#[inline(never)]
fn add_products(sums: &mut [[f32; 16]; 4], left: &[[f32; 16]; 8], columns: &[f32; 32]) {
    for (word, rows) in left.iter().enumerate() {
        for (col, sum) in sums.iter_mut().enumerate() {
            *sum = tabulate(|row| rows[row].mul_add(columns[8 * col + word], sum[row]));
        }
    }
}

fn words(machine: &Machine, near: Register, far: Register) -> Words {
    let halves = [machine.read::<u32>(near), machine.read(far)];
    let mut words = [0; 64];
    for (index, quad) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        *quad = halves[index % 2].as_chunks().0[index / 2];
    }
    words
}

/// Takes `m64n8k16.f32.f16.f16` and the like, and gives the shape and both factors' formats.
pub fn shape_and_formats(op: &mut Decoder) -> Result<([usize; 3], [Format; 2])> {
    let shape = op.kind()?.split(['m', 'n', 'k']).flat_map(str::parse).collect::<Vec<usize>>();
    ensure!(op.ty()? == "f32", "its sums must be f32");
    let mut format = || Format::named(op.ty()?).context("its factors must be floats of 8 or 16 bits");
    let formats = [format()?, format()?];
    ensure!(
        formats[0] == formats[1] || formats.map(|format| format.bits) == [8, 8],
        "its factors' types differ"
    );
    Ok((shape.try_into().ok().context("its shape is unknown")?, formats))
}

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.needs_whole_warp();
    let ([rows, cols, depth], [left, right]) = shape_and_formats(op)?;
    ensure!(
        op.has("row") && op.has("col") && op.has("f32") && (rows, cols) == (16, 8),
        "this form is unknown"
    );
    let (targets, addends, zero) = (op.targets(0)?, op.sources(3)?, op.constant(0));
    ensure!(targets.len() == 4 && addends.len() == 4, "it must have four sums");
    let (a, b) = match (depth * left.bits as usize, &op.sources(1)?[..], &op.sources(2)?[..]) {
        (256, &[a0, a1, a2, a3], &[b0, b1]) => ([a0, a1, a2, a3], [b0, b1]),
        (128, &[a0, a1], &[b0]) => ([a0, a1, zero, zero], [b0, zero]),
        _ => bail!("its fragments do not match its shape"),
    };
    action(move |machine| {
        machine.ensure_whole_warp()?;
        let mut sums = Left::from_fragments(machine, left, a).times(right, &words(machine, b[0], b[1]));
        for (sum, &addend) in sums.iter_mut().zip(&addends) {
            let addend = machine.read::<f32>(addend);
            *sum = tabulate(|lane| sum[lane] + addend[lane]);
        }
        targets.iter().zip(&sums).for_each(|(&target, sum)| machine.write(target, sum));
        Ok(())
    })
}
