//! Moves 8×8 matrices between shared memory and a warp's registers.

use anyhow::{Result, ensure};

use super::{Action, Decoder, action};
use crate::machine::Machine;
use crate::registers::tabulate;

/// 8×8 elements of sixteen bits. Flattened, it is one word for each lane.
type Matrix = [[u32; 4]; 8];

#[inline(always)]
pub fn quad(bytes: &[u8]) -> [u32; 4] {
    tabulate(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}

pub fn transposed(matrix: &Matrix) -> Matrix {
    let element = |row: usize, col: usize| matrix[row][col / 2] >> (col % 2 * 16) & 0xffff;
    tabulate(|row| tabulate(|word| element(2 * word, row) | element(2 * word + 1, row) << 16))
}

/// `ldmatrix`, `stmatrix` and `movmatrix`.
pub fn decode(op: &mut Decoder) -> Result<Action> {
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
            machine.ensure_whole_warp()
        });
    }
    let loads = op.name == "ldmatrix";
    let (registers, address) = (op.sources(usize::from(!loads))?, op.address(usize::from(loads), window)?);
    action(move |machine| {
        machine.ensure_whole_warp()?;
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
