//! A matmul with the ways to tile it, for those who price or measure kernels without generating them.

use anyhow::{Result, ensure};
use ingot_ir::{Bucket, Function, Numerics, Target};

use crate::{Chooser, Matmul, Tiling};

pub struct Tiled<'a> {
    pub matmul: Matmul<'a>,
    /// Never empty. The most promising come first.
    pub tilings: Vec<Tiling>,
    pub chosen: Tiling,
}

impl<'a> Tiled<'a> {
    /// `None` if the kernel has no matmul.
    pub fn new(
        kernel: &'a Function,
        bucket: Bucket,
        numerics: Numerics,
        target: &Target,
        choose: Chooser,
    ) -> Result<Option<Self>> {
        let Some(anchor) = kernel.matmul() else {
            return Ok(None);
        };
        let matmul = Matmul::new(kernel, anchor, bucket, numerics)?;
        let tilings = matmul.tilings(target);
        ensure!(!tilings.is_empty(), "no tile of this kernel fits {target}:\n{kernel}");
        Ok(Some(Self { chosen: choose(&matmul, &tilings), matmul, tilings }))
    }

    /// The estimated time of the chosen tiling when only `rows` rows hold a token. Other tiles exit at once.
    /// `None` for a queue, whose estimates only rank its tilings.
    pub fn ns_for_rows(&self, rows: usize, target: &Target) -> Option<f64> {
        let mut matmul = self.matmul.clone();
        matmul.rows = matmul.rows.min(rows);
        (!self.chosen.is_narrow()).then(|| matmul.estimate_ns(&self.chosen, target))
    }
}
