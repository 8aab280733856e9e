//! Runs passes in order, and verifies the module after each.

use std::fmt::{self, Display, Formatter};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use ingot_ir::{Bucket, Module, Numerics, Op, Phase, Plan, Rows, Target};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::lower::PlanBuilder;
use crate::memory::{self, Arena};
use crate::{Fired, Form, Variant, canonicalise, fuse, merge, plain, prune, rewrite, shard, specialise};

/// In the order that [`compile`] runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Pass {
    Canonicalise,
    Shard,
    Merge,
    Specialise,
    Rewrite,
    Prune,
    Fuse,
    Memory,
}

/// Everything but the module that a plan depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub target: Target,
    pub buckets: Vec<Bucket>,
    pub numerics: Numerics,
    /// How many ranks share the model. With one, [`Pass::Shard`] does not run.
    pub ranks: usize,
    /// One for each of the first buckets. The rest are compiled as usual, and so are all under batch invariance.
    #[serde(skip)]
    pub variants: Vec<Variant>,
}

impl Options {
    pub fn new(target: Target, buckets: Vec<Bucket>) -> Self {
        Self { target, buckets, numerics: Numerics::Fast, ranks: 1, variants: Vec::new() }
    }
}

/// For batch invariance, every bucket gets the rewrites and fusions that suit this one.
const MIDDLING: Bucket = Bucket { phase: Phase::Mixed, tokens: 256, outputs: 256 };

/// A module on its way through the passes.
#[derive(Clone, Debug)]
pub struct Optimised {
    pub module: Module,
    pub fired: Fired,
    /// What [`Pass::Rewrite`] chose from.
    pub forms: Vec<Form>,
    /// Known after [`Pass::Fuse`], if that priced this very bucket.
    pub estimated_ns: Option<f64>,
    arena: Arena,
    numerics: Numerics,
    ranks: usize,
    variant: Variant,
}

/// Is shown the module after each pass. Buckets compile in parallel.
pub type Watcher<'a> = &'a (dyn Fn(Pass, &Optimised) + Sync);

/// Compiles a traced model for every bucket.
pub fn compile(module: &Module, options: &Options) -> Result<Plan> {
    compile_without(module, options, &[], &|_, _| {})
}

/// As [`compile`], and adds the rules that it applied to `fired`.
pub fn compile_noting(module: &Module, options: &Options, fired: &mut Fired) -> Result<Plan> {
    let (sender, rules) = mpsc::channel();
    let plan =
        compile_without(module, options, &[], &|_, optimised| _ = sender.send(optimised.fired.clone()));
    fired.extend(rules.try_iter().flatten());
    plan
}

/// As [`compile`], with some passes switched off.
pub fn compile_without(module: &Module, options: &Options, off: &[Pass], watch: Watcher) -> Result<Plan> {
    ensure!(!options.buckets.is_empty(), "there must be at least one bucket");
    ensure!(!off.contains(&Pass::Specialise), "`specialise` binds the bucket, so it cannot be switched off");
    ensure!(
        !off.contains(&Pass::Shard),
        "`shard` goes by --tensor-parallel-size, so it cannot be switched off"
    );
    let returns_outputs =
        module.main.results.iter().all(|&result| module.main[result].ty.rows == Rows::Outputs);
    ensure!(returns_outputs, "a model must return logits for its output rows only");

    let run = |start: Optimised, passes: &[Pass], bucket: Option<Bucket>| {
        passes.iter().filter(|&&pass| pass != Pass::Shard || options.ranks != 1).try_fold(
            start,
            |before, &pass| {
                let after = if off.contains(&pass) {
                    before.skip(pass)
                } else {
                    before.run(&[pass], &options.target, bucket)?
                };
                watch(pass, &after);
                anyhow::Ok(after)
            },
        )
    };
    let (once, per_bucket) = Pass::VARIANTS.split_at(3);
    let start = Optimised::new(module.clone()).with_ranks(options.ranks);
    let general = run(Optimised { numerics: options.numerics, ..start }, once, None)?;
    let specialised = options.buckets.par_iter().enumerate().map(|(index, &bucket)| {
        let variant = options.variants.get(index).filter(|_| options.numerics == Numerics::Fast);
        let variant = variant.copied().unwrap_or_default();
        run(Optimised { variant, ..general.clone() }, per_bucket, Some(bucket))
    });
    Ok(Plan { numerics: options.numerics, ..plan_of(specialised.collect::<Result<_>>()?)? })
}

/// The plan of a module that is already fused, with exactly its kernels.
pub fn lower(fused: Module, target: &Target) -> Result<Plan> {
    let is_in_kernel = |op: &Op| !op.is_external() && !matches!(op, Op::Concat | Op::Call(_) | Op::Result(_));
    ensure!(
        !fused.main.nodes().any(|(_, node)| is_in_kernel(&node.op)),
        "@main must only call kernels: run `specialise` and `fuse` first"
    );
    plan_of(vec![Optimised::new(fused).run(&[Pass::Memory], target, None)?])
}

fn plan_of(buckets: Vec<Optimised>) -> Result<Plan> {
    let mut plan = PlanBuilder::default();
    for Optimised { module, arena, estimated_ns, .. } in buckets {
        let bucket = module.bucket.context("the module has no bucket")?;
        plan.add(&module, bucket, &arena, estimated_ns.unwrap_or_default())?;
    }
    Ok(plan.finish())
}

impl Optimised {
    pub fn new(module: Module) -> Self {
        Self {
            module,
            fired: Fired::new(),
            forms: Vec::new(),
            estimated_ns: None,
            arena: Arena::default(),
            numerics: Numerics::Fast,
            ranks: 1,
            variant: Variant::Usual,
        }
    }

    /// Sets how many ranks [`Pass::Shard`] shares the module among.
    pub fn with_ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// `bucket` is the one that [`Pass::Specialise`] binds. Later passes read it from the module.
    pub fn run(mut self, passes: &[Pass], target: &Target, bucket: Option<Bucket>) -> Result<Self> {
        for &pass in passes {
            self.run_pass(pass, target, bucket).with_context(|| format!("cannot run `{pass}`"))?;
            self.module.verify().with_context(|| format!("the module is invalid after `{pass}`"))?;
        }
        Ok(self)
    }

    fn skip(mut self, pass: Pass) -> Self {
        match (pass, self.module.bucket) {
            (Pass::Fuse, _) => self.module = plain::unfused(&self.module),
            (Pass::Memory, Some(bucket)) => self.arena = plain::unshared(&self.module.main, bucket),
            _ => {}
        }
        self
    }

    fn run_pass(&mut self, pass: Pass, target: &Target, bucket: Option<Bucket>) -> Result<()> {
        let Self { module, fired, forms, estimated_ns, arena, numerics, ranks, variant } = self;
        let bound = module.bucket.context("the module has no bucket: run `specialise` first");
        let is_fast = *numerics == Numerics::Fast;
        let suited = |bucket| if is_fast { bucket } else { MIDDLING };
        *arena = Arena::default();
        match pass {
            Pass::Canonicalise => *module = canonicalise::run(module, fired),
            Pass::Shard => *module = shard(module, *ranks)?,
            Pass::Merge => *module = merge::run(module, fired),
            Pass::Specialise => {
                ensure!(
                    module.bucket.is_none_or(|bound| Some(bound) == bucket),
                    "the module already has another bucket"
                );

                let specialised =
                    specialise::run(module, suited(bucket.context("no bucket was given")?), fired);
                *module = Module { bucket, ..specialised };
            }
            Pass::Rewrite => {
                (*module, *forms) = rewrite::run(module, suited(bound?), target, *variant, fired)
            }
            Pass::Prune if is_fast => *module = prune::run(module, bound?, target, fired),
            // It would fuse the last layer differently in some buckets.
            Pass::Prune => {}
            Pass::Fuse => {
                let (fused, ns) = fuse::run(module, suited(bound?), target, *variant, fired);
                (*module, *estimated_ns) = (Module { bucket: module.bucket, ..fused }, is_fast.then_some(ns));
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
