//! Runs passes in order, and verifies the module after each.

use std::fmt::{self, Display, Formatter};

use anyhow::{Context, Result, ensure};
use ingot_ir::{Bucket, Module, Plan, Rows, Target};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::lower::PlanBuilder;
use crate::memory::{self, Arena};
use crate::{Fired, canonicalise, fuse, merge, rewrite, specialise};

/// In the order that [`compile`] runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Pass {
    Canonicalise,
    Merge,
    Specialise,
    Rewrite,
    Fuse,
    Memory,
}

/// Everything but the module that a plan depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub target: Target,
    pub buckets: Vec<Bucket>,
    /// Whether to run [`Pass::Rewrite`], the one pass that changes how results are rounded.
    pub rewrite: bool,
}

/// A module on its way through the passes.
#[derive(Clone, Debug)]
pub struct Optimised {
    pub module: Module,
    pub fired: Fired,
    /// Known after [`Pass::Fuse`].
    pub estimated_ns: Option<f64>,
    arena: Arena,
}

/// Compiles a traced model for every bucket.
pub fn compile(module: &Module, options: &Options) -> Result<Plan> {
    compile_noting(module, options, &mut Fired::new())
}

/// As [`compile`], and adds the rules that it applied to `fired`.
pub fn compile_noting(module: &Module, options: &Options, fired: &mut Fired) -> Result<Plan> {
    ensure!(!options.buckets.is_empty(), "there must be at least one bucket");
    let returns_outputs =
        module.main.results.iter().all(|&result| module.main[result].ty.rows == Rows::Outputs);
    ensure!(returns_outputs, "a model must return logits for its output rows only");

    let (once, per_bucket) = Pass::VARIANTS.split_at(2);
    let per_bucket: Vec<Pass> =
        per_bucket.iter().copied().filter(|&pass| options.rewrite || pass != Pass::Rewrite).collect();
    let general = Optimised::new(module.clone()).run(once, &options.target, None)?;
    let specialise = |&bucket: &Bucket| general.clone().run(&per_bucket, &options.target, Some(bucket));
    let specialised: Vec<Optimised> = options.buckets.par_iter().map(specialise).collect::<Result<_>>()?;

    let mut plan = PlanBuilder::default();
    for (&bucket, optimised) in options.buckets.iter().zip(specialised) {
        plan.add(&optimised.module, bucket, &optimised.arena, optimised.estimated_ns.unwrap_or_default())?;
        fired.extend(optimised.fired);
    }
    Ok(plan.finish())
}

impl Optimised {
    pub fn new(module: Module) -> Self {
        Self { module, fired: Fired::new(), estimated_ns: None, arena: Arena::default() }
    }

    /// `bucket` is the one that [`Pass::Specialise`] binds. Later passes read it from the module.
    pub fn run(mut self, passes: &[Pass], target: &Target, bucket: Option<Bucket>) -> Result<Self> {
        for &pass in passes {
            self.run_pass(pass, target, bucket).with_context(|| format!("cannot run `{pass}`"))?;
            self.module.verify().with_context(|| format!("the module is invalid after `{pass}`"))?;
        }
        Ok(self)
    }

    fn run_pass(&mut self, pass: Pass, target: &Target, bucket: Option<Bucket>) -> Result<()> {
        let Self { module, fired, estimated_ns, arena } = self;
        let bound = module.bucket.context("the module has no bucket: run `specialise` first");
        *arena = Arena::default();
        match pass {
            Pass::Canonicalise => *module = canonicalise::run(module, fired),
            Pass::Merge => *module = merge::run(module, fired),
            Pass::Specialise => {
                ensure!(
                    module.bucket.is_none_or(|bound| Some(bound) == bucket),
                    "the module already has another bucket"
                );

                *module = specialise::run(module, bucket.context("no bucket was given")?, fired)
            }
            Pass::Rewrite => *module = rewrite::run(module, bound?, target, fired),
            Pass::Fuse => {
                let (fused, ns) = fuse::run(module, bound?, target, fired);
                (*module, *estimated_ns) = (fused, Some(ns));
            }
            Pass::Memory => *arena = memory::run(&module.main, bound?, fired),
        }
        Ok(())
    }
}

/// The module's text, with the arena in comments.
impl Display for Optimised {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}", self.module)?;
        let names = self.module.main.value_names();
        for (value, range) in &self.arena.ranges {
            writeln!(f, "; {} at {range:?}", names[value.index()])?;
        }
        Ok(())
    }
}
