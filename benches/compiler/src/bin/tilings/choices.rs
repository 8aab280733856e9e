//! Lists a plan's matmuls, and generates the plan with chosen tilings.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::Result;
use ingot_codegen::{Generated, Matmul, Tiling};
use ingot_ir::{Plan, Target};

/// By the index of the kernel in the plan. Other matmuls keep their most promising tiling.
pub type Choices = BTreeMap<usize, Tiling>;

pub struct Candidates {
    pub kernel: usize,
    pub calls: usize,
    pub cols: usize,
    pub depth: usize,
    pub tilings: Vec<Tiling>,
}

/// The matmuls of a plan with one schedule.
pub fn matmuls(plan: &Plan, target: &Target) -> Result<Vec<Candidates>> {
    let found = RefCell::new(Vec::new());
    ingot_codegen::generate(plan, target, &|matmul, tilings| {
        let kernel = index_of(plan, matmul);
        let calls = plan.schedules[0].calls.iter().filter(|call| call.kernel == kernel).count();
        found.borrow_mut().push(Candidates {
            kernel,
            calls,
            cols: matmul.cols,
            depth: matmul.depth,
            tilings: tilings.to_vec(),
        });
        tilings[0]
    })?;
    Ok(found.into_inner())
}

pub fn generate(plan: &Plan, target: &Target, choices: &Choices) -> Result<Generated> {
    ingot_codegen::generate(plan, target, &|matmul, tilings| {
        *choices.get(&index_of(plan, matmul)).unwrap_or(&tilings[0])
    })
}

fn index_of(plan: &Plan, matmul: &Matmul) -> usize {
    plan.kernels.iter().position(|kernel| kernel == matmul.kernel).unwrap_or_default()
}
