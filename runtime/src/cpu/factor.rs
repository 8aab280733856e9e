//! A matmul's weight, quantised or not.

use std::ops::Range;

use anyhow::{Result, ensure};
use ingot_cpu_kernels::Strided;
use ingot_cpu_kernels::linear::{Groups, Packing};
use ingot_ir::fused::Storage;
use ingot_ir::{Function, Value};

use super::frame::{Argument, Frame};
use super::memory::packing;

pub struct Factor {
    stored: Argument,
    /// A group's size, and the scales and perhaps the zeros.
    groups: Option<(usize, Vec<Argument>)>,
    pub packing: Packing,
}

impl Factor {
    pub fn new(function: &Function, weight: Value) -> Result<Self> {
        let argument = |&value: &Value| Argument::of(function, value);
        let Storage { codes, factors, group: size, .. } = function.storage(weight);
        let (stored, factors) =
            (argument(&codes)?, factors.iter().map(argument).collect::<Result<Vec<_>>>()?);
        let (packing, groups) = (packing(stored.ty), (!factors.is_empty()).then_some((size, factors)));
        let block = packing.block_cols();
        ensure!(
            size.is_multiple_of(block) || size >= stored.ty.cols,
            "{} needs groups of a multiple of {block}, not {size}",
            stored.ty.dtype
        );
        Ok(Self { stored, groups, packing })
    }

    pub fn depth(&self) -> usize {
        self.stored.ty.cols
    }

    /// Multiplies as many rows of `x` as `sums` has room for by these rows, and returns their columns of it.
    pub fn multiply<'s>(
        &self,
        frame: Frame,
        x: Strided,
        rows: Range<usize>,
        sums: &'s mut [f32],
    ) -> Strided<'s> {
        let (matrix, panels) =
            (|argument: &Argument| &frame.weight(*argument).matrix, self.packing.whole_panels(rows.clone()));
        match &self.groups {
            Some((size, factors)) => {
                let groups =
                    Groups { size: *size, scales: matrix(&factors[0]), zeros: factors.get(1).map(matrix) };
                matrix(&self.stored).multiply_codes(x, panels.clone(), Some(groups), sums);
            }
            None => matrix(&self.stored).multiply(x, panels.clone(), sums),
        }
        Strided { floats: sums, stride: panels.len() }.skip(0, rows.start - panels.start)
    }
}
