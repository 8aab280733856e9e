//! How a matmul's weight is stored. kernels/cuda/codes.cuh is the device's side.

use anyhow::{Result, ensure};
use ingot_ir::fused::Storage;
use ingot_ir::{DType, Function, Type, Value};
use itertools::Itertools;
use num_integer::gcd;

use crate::emit::parameter;
use crate::program::Program;

/// Main loops take up to this many neighbouring columns to be of one group.
const GROUP_GRAIN: usize = 32;
const WIDEST_SPAN: usize = 128;

#[derive(Clone)]
pub struct Weight<'a> {
    pub codes: Value,
    pub ty: Type,
    /// The scales, and perhaps the zeros, that the main loop applies.
    pub factors: &'a [Value],
    pub group: usize,
    /// Aligned runs of this many rows have the same factors.
    pub height: usize,
}

impl<'a> Weight<'a> {
    pub fn new(kernel: &'a Function, weight: Value) -> Result<Self> {
        let Storage { codes, factors, group, height } = kernel.storage(weight);
        // A thread loads sixteen bytes at a time.
        let (ty, run) = (kernel[codes].ty, 128 / kernel[codes].ty.dtype.bits());
        let Type { dtype, cols, .. } = ty;
        ensure!(
            cols.is_multiple_of(run),
            "a {dtype} matmul on a GPU needs a multiple of {run} input columns, not {cols}"
        );
        ensure!(
            group.is_multiple_of(GROUP_GRAIN) || group >= cols,
            "quantised weights on a GPU need groups of a multiple of {GROUP_GRAIN}, not {group}"
        );
        Ok(Self { codes, ty, factors, group, height })
    }

    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// How many neighbouring columns a main loop takes to have the same factors.
    pub fn span(&self) -> usize {
        if self.group >= self.ty.cols { WIDEST_SPAN } else { gcd(self.group, WIDEST_SPAN) }
    }

    pub fn declare(&self, program: &mut Program) {
        program.line(format!("using Weight = {};", self.dtype()));
        program.address("weight", self.codes);
        program.constant("HAS_FACTORS", !self.factors.is_empty());
        program.constant("FACTOR_SPAN", self.span());
        let groups = self.ty.cols.div_ceil(self.group);
        // Main loops ask for columns past the end too, whose inputs are zero.
        let at = format!("row * {groups} + min(col / {}, {}u)", self.group, groups - 1);
        let loads = self.factors.iter().map(|&factor| format!("fetch<1>({} + ({at}))", parameter(factor)));
        program.method(
            "auto factors(u32 row, u32 col)",
            [format!("return factors_of({});", loads.format(", "))],
        );
    }
}
