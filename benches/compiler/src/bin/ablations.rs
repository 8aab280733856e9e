//! Times a model's steps with each optimisation switched off in turn.
//!
//! `ablations CONFIG_FOLDER BUCKET…` prints CSV, in milliseconds a step. Weights are random.

use std::time::Duration;

use anyhow::{Result, bail};
use ingot_codegen::{BEST, Builder, Nvrtc, generate};
use ingot_ir::{Bucket, DType, Phase, Target};
use ingot_models::{Config, Weights};
use ingot_passes::{Options, Pass};
use ingot_runtime::bench;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot_runtime::step::{Executor, PoolOptions};
use itertools::Itertools;

const DECODE_CONTEXT: usize = 256;
const PROMPT: usize = 1024;
const BUDGET: Duration = Duration::from_millis(100);

fn main() -> Result<()> {
    let arguments = std::env::args().skip(1).collect_vec();
    let [folder, buckets @ ..] = &arguments[..] else { bail!("usage: ablations CONFIG_FOLDER BUCKET…") };
    let (gpu, module) = (Gpu::open()?, Config::read(folder)?.trace(DType::BF16)?);
    let (own, nvrtc) = (gpu.target()?, Nvrtc::find(&ingot_runtime::artifact::cache_dir())?);
    let mut builder = Builder::new(&nvrtc, own.sm.unwrap_or_default());

    let all = LaunchOptions::default();
    let older = |Target { sm, shared_bytes, .. }| Target { sm, shared_bytes, ..own };
    let variants = [
        ("nothing", own, None, all),
        ("graphs", own, None, LaunchOptions { graphs: false, ..all }),
        ("dependent launch", own, None, LaunchOptions { overlap: false, ..all }),
        ("rewriting", own, Some(Pass::Rewrite), all),
        ("pruning", own, Some(Pass::Prune), all),
        // The kernels of any later card: mma.sync, with dependent launch.
        ("wgmma", Target { sm: Some(100), ..own }, None, all),
        ("all that sm_89 lacks", older("sm_89".parse()?), None, all),
        ("all that sm_80 lacks", older("sm_80".parse()?), None, all),
    ];
    println!("without,{}", buckets.join(","));
    let buckets: Vec<Bucket> = buckets.iter().map(|bucket| bucket.parse()).try_collect()?;
    for (name, target, off, launch) in variants {
        let plan = ingot_passes::compile_without(
            &module,
            &Options::new(target, buckets.clone()),
            off.as_slice(),
            &|_, _| {},
        )?;
        let code = builder.build(vec![generate(&plan, &target, BEST)?])?.remove(0);
        let pool = PoolOptions { context: PROMPT, bytes: None, gpu_memory_utilization: 0.9, poison: false };
        let mut executor = CudaExecutor::new(gpu.clone(), &plan, &code, &Weights::dummy(), pool, launch)?;
        let time = |bucket: &Bucket| {
            let context = if bucket.phase == Phase::Decode { DECODE_CONTEXT } else { PROMPT };
            let step = bench::step(executor.capacity(), bucket.phase, bucket.tokens, context)?;
            anyhow::Ok(format!("{:.3}", bench::time(&mut executor, &step, BUDGET)?.as_secs_f64() * 1e3))
        };
        println!("{name},{}", buckets.iter().map(time).collect::<Result<Vec<_>>>()?.join(","));
    }
    Ok(())
}
