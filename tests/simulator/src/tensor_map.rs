//! Describes a matrix to the copy engine.

use anyhow::{Result, ensure};

use crate::global::Global;

/// Tells an encoded map from other bytes.
const MAGIC: u64 = u64::from_le_bytes(*b"ingotmap");

pub struct TensorMap {
    pub address: u64,
    pub element_bytes: u64,
    pub cols: u64,
    pub rows: u64,
    pub row_bytes: u64,
    pub box_cols: u64,
    pub box_rows: u64,
    /// Sixteen for none.
    pub swizzle_bytes: u64,
}

/// Permutes the 16-byte chunks within each `span` bytes of shared memory, by the address's higher bits.
pub fn swizzled(address: u64, span: u64) -> u64 {
    address ^ ((address >> 3) & (span - 16))
}

impl TensorMap {
    pub fn encode(self) -> Result<[u64; 16]> {
        let Self { address, element_bytes, cols, rows, row_bytes, box_cols, box_rows, swizzle_bytes } = self;
        let box_row_bytes = box_cols * element_bytes;
        ensure!(
            [address, row_bytes, box_row_bytes].iter().all(|bytes| bytes.is_multiple_of(16)),
            "a tensor map's address, stride and box width must be multiples of 16 bytes"
        );
        ensure!(
            cols > 0 && rows > 0 && [box_cols, box_rows].iter().all(|extent| (1..=256).contains(extent)),
            "a tensor map cannot have {rows}×{cols} elements in boxes of {box_rows}×{box_cols}"
        );
        ensure!(
            swizzle_bytes == 16 || box_row_bytes == swizzle_bytes,
            "a box with rows of {box_row_bytes} bytes does not match a swizzle of {swizzle_bytes}"
        );
        let fields = [address, element_bytes, cols, rows, row_bytes, box_cols, box_rows, swizzle_bytes];
        Ok(std::array::from_fn(|index| fields.get(index).copied().unwrap_or(MAGIC)))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let [address, element_bytes, cols, rows, row_bytes, box_cols, box_rows, swizzle_bytes, magic] =
            std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        ensure!(magic == MAGIC, "this is not a tensor map");
        Ok(Self { address, element_bytes, cols, rows, row_bytes, box_cols, box_rows, swizzle_bytes })
    }

    /// The box at this corner, as it will lie at shared address `to`. What is outside the matrix is zero.
    pub fn fetch(&self, global: &mut Global, col: i32, row: i32, to: u64) -> Result<Vec<u8>> {
        let first_byte = i64::from(col) * self.element_bytes as i64;
        ensure!(first_byte % 16 == 0, "a box must start a multiple of 16 bytes into a row, not {first_byte}");
        let (width, box_width) = (self.cols * self.element_bytes, self.box_cols * self.element_bytes);
        let mut image = vec![0; (self.box_rows * box_width) as usize];
        for box_row in 0..self.box_rows {
            for chunk in (0..box_width).step_by(16) {
                let row = box_row.wrapping_add_signed(row.into());
                let byte = chunk.wrapping_add_signed(first_byte);
                if row < self.rows && byte < width {
                    let count = (width - byte).min(16) as usize;
                    let place = swizzled(to + box_row * box_width + chunk, self.swizzle_bytes) - to;
                    image[place as usize..][..count]
                        .copy_from_slice(global.bytes(self.address + row * self.row_bytes + byte, count)?);
                }
            }
        }
        Ok(image)
    }
}
