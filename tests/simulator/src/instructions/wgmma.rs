//! A warpgroup's products. Each warp computes its own sixteen rows.

use anyhow::{Result, bail, ensure};

use super::barriers::meet;
use super::matrices::{quad, transposed};
use super::mma::{Left, Words, shape_and_formats};
use super::{Action, Decoder, action, nothing, waiting};
use crate::block::{Block, NAMED_BARRIERS, Product};
use crate::registers::{LANES, tabulate};
use crate::tensor_map::swizzled;

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.needs_whole_warp();
    match op.kind()? {
        "fence" => nothing(),
        "commit_group" => action(|machine| {
            machine.warp.product_commits += 1;
            Ok(())
        }),
        "wait_group" => await_products(op.immediate(0)? as u32),
        "mma_async" => multiply(op),
        other => bail!("`.{other}` is unknown here"),
    }
}

/// Each warp multiplies at once, but a product is complete only when all four have.
fn await_products(pending: u32) -> Result<Action> {
    waiting(move |machine| {
        let (warpgroup, commits) = (machine.warp.index / 4, machine.warp.product_commits);
        // The other warps get a turn first, so that a copy which could start too early does.
        let has_yielded = std::mem::replace(&mut machine.warp.has_yielded, true);
        if !has_yielded || !meet(machine, NAMED_BARRIERS + warpgroup, 128, 0) {
            return Ok(false);
        }
        machine.warp.has_yielded = false;
        let is_running =
            |product: &Product| product.warpgroup != warpgroup || product.group + pending >= commits;
        machine.block().products.retain(is_running);
        Ok(true)
    })
}

fn multiply(op: &mut Decoder) -> Result<Action> {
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
        machine.ensure_whole_warp()?;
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
        let (warpgroup, group) = (machine.warp.index / 4, machine.warp.product_commits);
        machine.block().products.push(Product { warpgroup, group, address: right.start });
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
