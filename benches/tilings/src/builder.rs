//! Compiles a plan with chosen tilings, and each distinct kernel only once.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use ingot_codegen::{Generated, Matmul, Nvrtc, Tiling, compile_source, generate};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Plan, Target};
use itertools::Itertools;
use rayon::prelude::*;

/// By the index of the kernel in the plan. Other matmuls keep their most promising tiling.
pub type Choices = BTreeMap<usize, Tiling>;

pub struct Candidates {
    pub kernel: usize,
    pub calls: usize,
    pub cols: usize,
    pub depth: usize,
    pub tilings: Vec<Tiling>,
}

pub struct Builder {
    target: Target,
    nvrtc: Nvrtc,
    cubins: HashMap<String, Vec<u8>>,
}

impl Builder {
    pub fn new(target: Target) -> Result<Self> {
        Ok(Self {
            target,
            nvrtc: Nvrtc::find(&ingot_runtime::artifact::cache_dir())?,
            cubins: HashMap::new(),
        })
    }

    /// The matmuls of a plan with one schedule.
    pub fn matmuls(&self, plan: &Plan) -> Result<Vec<Candidates>> {
        let found = RefCell::new(Vec::new());
        generate(plan, &self.target, &|matmul, tilings| {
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

    pub fn build(&mut self, plan: &Plan, variants: &[Choices]) -> Result<Vec<DeviceCode>> {
        let generate = |choices: &Choices| {
            generate(plan, &self.target, &|matmul, tilings| {
                *choices.get(&index_of(plan, matmul)).unwrap_or(&tilings[0])
            })
        };
        let generated: Vec<Generated> = variants.par_iter().map(generate).collect::<Result<_>>()?;
        let sources = generated.iter().flat_map(|generated| &generated.sources).unique();
        let new = sources.filter(|source| !self.cubins.contains_key(*source)).collect_vec();
        let sm = self.target.sm.unwrap_or_default();
        let compile = |source: &String| Ok((source.clone(), compile_source(source, sm, &self.nvrtc)?.cubin));
        let compiled: Vec<_> = new.into_par_iter().with_max_len(1).map(compile).collect::<Result<_>>()?;
        self.cubins.extend(compiled);

        let link = |Generated { sources, code }| DeviceCode {
            cubins: sources.iter().map(|source| self.cubins[source].clone()).collect(),
            ..code
        };
        Ok(generated.into_iter().map(link).collect())
    }
}

fn index_of(plan: &Plan, matmul: &Matmul) -> usize {
    plan.kernels.iter().position(|kernel| kernel == matmul.kernel).unwrap_or_default()
}
