//! Tensor cores.
//!
//! Whatever its type, a product is eight words deep, and both factors pack their elements into words alike.
//! With g = lane / 4 and t = lane % 4, a lane holds
//! - of the left factor, word t of rows g and g + 8, then word t + 4 of each;
//! - of the right factor, words t and t + 4 of column g;
//! - of the sums, columns 2t and 2t + 1 of row g, then of row g + 8.

use anyhow::{Context, Result, bail, ensure};

use super::barriers::meet;
use super::{Action, Decoder, action, nothing, waiting};
use crate::block::{Block, NAMED_BARRIERS};
use crate::machine::Machine;
use crate::minifloat::Format;
use crate::registers::{LANES, Lanes, Register, tabulate};
use crate::tensor_map::swizzled;

/// Eight rows of the left factor or columns of the right, of eight words each.
type Words = [u32; 64];

/// Sixteen rows, by an element's place in its word, then by word, then by row.
struct Left([[[f32; 16]; 8]; 4]);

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
    fn new(format: Format, halves: [Words; 2]) -> Self {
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

    fn from_fragments(machine: &Machine, format: Format, a: [Register; 4]) -> Self {
        Self::new(format, [words(machine, a[0], a[2]), words(machine, a[1], a[3])])
    }

    /// The four fragments of its product with eight columns.
    #[inline(never)]
    fn times(&self, format: Format, right: &Words) -> [Lanes<f32>; 4] {
        let mut sums = [[0f32; 16]; 8];
        for (place, left) in self.0.iter().enumerate().take(32 / format.bits as usize) {
            let right = widen(format, right, place);
            for (sum, column) in sums.iter_mut().zip(right.as_chunks::<8>().0) {
                *sum = (0..8)
                    .fold(*sum, |sum, word| tabulate(|row| left[word][row].mul_add(column[word], sum[row])));
            }
        }
        tabulate(|index| tabulate(|lane| sums[lane % 4 * 2 + index % 2][lane / 4 + index / 2 * 8]))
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

fn ensure_whole_warp(machine: &Machine) -> Result<()> {
    ensure!(machine.active == u32::MAX, "every lane must take part, but only {:#x} do", machine.active);
    Ok(())
}

/// Takes `m64n8k16.f32.f16.f16` and the like, and gives the shape and both factors' formats.
fn shape_and_formats(op: &mut Decoder) -> Result<([usize; 3], [Format; 2])> {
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

pub fn mma(op: &mut Decoder) -> Result<Action> {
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
        ensure_whole_warp(machine)?;
        let mut sums = Left::from_fragments(machine, left, a).times(right, &words(machine, b[0], b[1]));
        for (sum, &addend) in sums.iter_mut().zip(&addends) {
            let addend = machine.read::<f32>(addend);
            *sum = tabulate(|lane| sum[lane] + addend[lane]);
        }
        targets.iter().zip(&sums).for_each(|(&target, sum)| machine.write(target, sum));
        Ok(())
    })
}

pub fn wgmma(op: &mut Decoder) -> Result<Action> {
    op.needs_whole_warp();
    match op.kind()? {
        "fence" | "commit_group" => nothing(),
        // Each warp multiplies at once, but a product is complete only when all four have.
        "wait_group" => waiting(|machine| Ok(meet(machine, NAMED_BARRIERS + machine.warp.index / 4, 128, 0))),
        "mma_async" => multiply_in_warpgroup(op),
        other => bail!("`.{other}` is unknown here"),
    }
}

fn multiply_in_warpgroup(op: &mut Decoder) -> Result<Action> {
    let ([rows, cols, depth], [left_format, right_format]) = shape_and_formats(op)?;
    let (sums, a, b, accumulates) = (op.targets(0)?, op.sources(1)?, op.source(2)?, op.source(3)?);
    ensure!(
        (rows, depth * left_format.bits as usize, 2 * sums.len()) == (64, 256, cols)
            && cols.is_multiple_of(8),
        "its sums do not match its shape"
    );
    let sign = (op.immediate(4)? as i32 * op.immediate(5)? as i32) as f32;
    let transposes =
        (6..op.count()).map(|index| Ok(op.immediate(index)? != 0)).collect::<Result<Vec<_>>>()?;
    let (left_transposed, right_transposed) = match (left_format.bits, a.len(), &transposes[..]) {
        (16, 1, &[left, right]) => (left, right),
        (16, 4, &[right]) => (false, right),
        (8, 1 | 4, []) => (false, false),
        _ => bail!("its operands do not match its type"),
    };
    action(move |machine| {
        ensure_whole_warp(machine)?;
        let left = if let [a0, a1, a2, a3] = a[..] {
            Left::from_fragments(machine, left_format, [a0, a1, a2, a3])
        } else {
            let (matrix, first) =
                (Described::new(machine.get(a[0]), left_transposed)?, machine.warp.index as u64 % 4 * 2);
            Left::new(
                left_format,
                [matrix.eight(machine.block(), first)?, matrix.eight(machine.block(), first + 1)?],
            )
        };
        let (right, accumulates) =
            (Described::new(machine.get(b), right_transposed)?, machine.get(accumulates));
        for (sums, group) in sums.chunks(4).zip(0..) {
            let products = left.times(right_format, &right.eight(machine.block(), group)?);
            for (&sum, product) in sums.iter().zip(&products) {
                let old = if accumulates { machine.read(sum) } else { [0f32; LANES] };
                machine.write(sum, &tabulate(|lane| product[lane].mul_add(sign, old[lane])));
            }
        }
        Ok(())
    })
}

/// A factor in shared memory.
struct Described {
    start: u64,
    leading: u64,
    stride: u64,
    /// Sixteen for no swizzle.
    span: u64,
    /// Whether the depth runs across its rows in memory, rather than along them.
    is_transposed: bool,
}

impl Described {
    fn new(descriptor: u64, is_transposed: bool) -> Result<Self> {
        ensure!(descriptor >> 49 & 7 == 0, "a descriptor's base offset is not simulated");
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) << 4);
        Ok(Self {
            start,
            leading,
            stride,
            span: [16, 128, 64, 32][(descriptor >> 62) as usize],
            is_transposed,
        })
    }

    /// The rows or columns from 8 × `group` on.
    fn eight(&self, block: &mut Block, group: u64) -> Result<Words> {
        let Self { start, leading, stride, span, is_transposed } = *self;
        // The offsets of the first 8×8 matrix, and from it to the next along the depth.
        let (first, deeper) = match (is_transposed, span) {
            (_, 16) => (group * stride, leading),
            (false, _) => (group * stride, 16),
            (true, _) => (16 * group / span * leading + 16 * group % span, stride),
        };
        let mut words = [0; 64];
        for half in 0..2 {
            let mut matrix = [[0; 4]; 8];
            for (row, index) in matrix.iter_mut().zip(0..) {
                *row = quad(
                    block.bytes(swizzled(start + first + half as u64 * deeper + index * span, span), 16)?,
                );
            }
            for (index, row) in if is_transposed { transposed(&matrix) } else { matrix }.iter().enumerate() {
                words[8 * index + 4 * half..][..4].copy_from_slice(row);
            }
        }
        Ok(words)
    }
}

/// 8×8 elements of sixteen bits. Flattened, it is one word for each lane.
type Matrix = [[u32; 4]; 8];

#[inline(always)]
fn quad(bytes: &[u8]) -> [u32; 4] {
    tabulate(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}

fn transposed(matrix: &Matrix) -> Matrix {
    let element = |row: usize, col: usize| matrix[row][col / 2] >> (col % 2 * 16) & 0xffff;
    tabulate(|row| tabulate(|word| element(2 * word, row) | element(2 * word + 1, row) << 16))
}

/// `ldmatrix`, `stmatrix` and `movmatrix`.
pub fn transfer(op: &mut Decoder) -> Result<Action> {
    op.needs_whole_warp();
    ensure!(op.has("m8n8") && op.has("b16"), "only 8×8 matrices of 16 bits are known");
    op.one_of(&["x1", "x2", "x4"]);
    let (window, is_transposed) = (op.window(), op.has("trans"));
    let turn = move |matrix: Matrix| if is_transposed { transposed(&matrix) } else { matrix };
    let gather = |machine: &Machine, source| tabulate(|row| machine.read::<u32>(source).as_chunks().0[row]);
    let scatter = |machine: &mut Machine, target, matrix: Matrix| {
        machine.write(target, &tabulate(|lane| matrix[lane / 4][lane % 4]));
    };
    if op.name == "movmatrix" {
        let (target, source) = (op.target(0)?, op.source(1)?);
        return action(move |machine| {
            scatter(machine, target, turn(gather(machine, source)));
            ensure_whole_warp(machine)
        });
    }
    let loads = op.name == "ldmatrix";
    let (registers, address) = (op.sources(usize::from(!loads))?, op.address(usize::from(loads), window)?);
    action(move |machine| {
        ensure_whole_warp(machine)?;
        let addresses = address.all(machine);
        for (index, &register) in registers.iter().enumerate() {
            let mut matrix = if loads { Matrix::default() } else { turn(gather(machine, register)) };
            for (row, lane) in matrix.iter_mut().zip(8 * index..) {
                machine.lane = Some(lane);
                let bytes = machine.access(addresses[lane], 16)?;
                if loads {
                    *row = quad(bytes)
                } else {
                    bytes.copy_from_slice(row.map(u32::to_le_bytes).as_flattened())
                }
            }
            if loads {
                scatter(machine, register, turn(matrix));
            }
        }
        machine.lane = None;
        Ok(())
    })
}
