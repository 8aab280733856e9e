//! Times matmul tilings inside whole steps, to check the estimates that rank them.
//!
//! `tilings CONFIG_FOLDER CANDIDATES BUCKET…` prints CSV. It takes the matmuls of a bucket in turn,
//! and keeps the best tiling of each while it tries the next. Each row has the times of one layer's kernels.

mod choices;

use std::time::Duration;

use anyhow::{Result, bail};
use ingot_codegen::{Builder, Nvrtc, Tiling};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{DType, Phase, Plan};
use ingot_models::{Config, Weights};
use ingot_passes::Options;
use ingot_runtime::bench;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot_runtime::step::{Executor, PoolOptions};
use itertools::Itertools;

use crate::choices::Choices;

/// The first and the last layer have kernels of their own, so only the others are timed.
const LAYERS: usize = 5;
const DECODE_CONTEXT: usize = 256;
const PROMPT: usize = 1024;
const PAGES: usize = 8192;
const REPEATS: usize = 3;

fn main() -> Result<()> {
    let arguments = std::env::args().skip(1).collect_vec();
    let [folder, count, buckets @ ..] = &arguments[..] else {
        bail!("usage: tilings CONFIG_FOLDER CANDIDATES BUCKET…")
    };
    let (gpu, count) = (Gpu::open()?, count.parse()?);
    let config = Config { num_hidden_layers: LAYERS, ..Config::read(folder)? };
    let options = Options::new(gpu.target()?, buckets.iter().map(|it| it.parse()).try_collect()?);
    let whole = ingot_passes::compile(&config.trace(DType::BF16)?, &options)?;

    let (target, nvrtc) = (&options.target, Nvrtc::find(&ingot_runtime::artifact::cache_dir())?);
    let mut builder = Builder::new(&nvrtc, target.sm.unwrap_or_default());
    let code = builder.build(vec![choices::generate(&whole, target, &Choices::new())?])?.remove(0);
    let pool = PoolOptions {
        context: 16384,
        bytes: Some(PAGES * whole.page_bytes()),
        gpu_memory_utilization: 0.9,
        poison: false,
    };
    let mut executor =
        CudaExecutor::new(gpu, &whole, &code, &Weights::dummy(), pool, LaunchOptions::default())?;

    println!("phase,tokens,cols,depth,rank,tiling,layer_us,kernels_us,step_us,outside_us");
    for schedule in &whole.schedules {
        let (bucket, plan) = (schedule.bucket, Plan { schedules: vec![schedule.clone()], ..whole.clone() });
        let mut best = Choices::new();
        for matmul in choices::matmuls(&plan, target)?
            .into_iter()
            .filter(|matmul| matmul.calls >= LAYERS - 2 || matmul.cols == plan.vocabulary)
        {
            let candidates = spread(&matmul.tilings, count);
            let with = |&(_, tiling): &(usize, Tiling)| {
                best.clone().into_iter().chain([(matmul.kernel, tiling)]).collect()
            };
            let codes = builder.build(
                candidates.iter().map(|it| choices::generate(&plan, target, &with(it))).try_collect()?,
            )?;
            let mut times = Vec::new();
            for ((rank, tiling), code) in candidates.iter().zip(&codes) {
                let Timing { layer, outside, step } = time(&mut executor, &plan, code)?;
                let list = |times: &[f64]| times.iter().map(|us| format!("{us:.2}")).join(" ");
                let total: f64 = layer.iter().sum();
                let (cols, depth) = (matmul.cols, matmul.depth);
                println!(
                    "{},{},{cols},{depth},{rank},{tiling},{total:.2},{},{step:.1},{}",
                    bucket.phase,
                    bucket.tokens,
                    list(&layer),
                    list(&outside)
                );
                times.push(total);
            }
            best.extend(
                times
                    .iter()
                    .position_min_by(|a, b| a.total_cmp(b))
                    .map(|index| (matmul.kernel, candidates[index].1)),
            );
        }
    }
    Ok(())
}

/// Ranks and tilings: all of the most promising, and ever fewer of the rest.
fn spread(tilings: &[Tiling], count: usize) -> Vec<(usize, Tiling)> {
    let ranks = (0..count).map(|index| index + index.pow(3) / (10 * count));
    ranks.filter_map(|rank| Some((rank, *tilings.get(rank)?))).collect()
}

/// In microseconds.
struct Timing {
    /// The mean of each launch in the middle layers.
    layer: Vec<f64>,
    /// The first two launches, the last four, and what the launches leave of the step.
    outside: Vec<f64>,
    step: f64,
}

fn time(executor: &mut CudaExecutor, plan: &Plan, code: &DeviceCode) -> Result<Timing> {
    let schedule = &plan.schedules[0];
    // SAFETY: the plan is one of the first plan's schedules, and only its tilings have changed.
    unsafe { executor.replace_code(plan, code, LaunchOptions::default())? };
    let context = if schedule.bucket.phase == Phase::Decode { DECODE_CONTEXT } else { PROMPT };
    let step = bench::step(executor.capacity(), schedule.bucket.phase, schedule.bucket.tokens, context)?;
    let (mut step_us, mut sums) = (0.0, Vec::new());
    for _ in 0..REPEATS {
        step_us += bench::time(executor, &step, Duration::ZERO)?.as_secs_f64() * 1e6 / REPEATS as f64;
        let times = executor.launch_times()?;
        sums.resize(times.len(), 0.0);
        sums.iter_mut().zip(times).for_each(|(sum, time)| *sum += time.as_secs_f64() * 1e6 / REPEATS as f64);
    }

    let launches = code.schedules[0].launches(schedule);
    let attentions =
        launches.positions(|(launch, _)| launch.entry.ends_with("decode_attention")).collect_vec();
    let (middle, period) = (&sums[attentions[1]..attentions[LAYERS - 1]], attentions[2] - attentions[1]);
    let mean = |offset| middle.iter().skip(offset).step_by(period).sum::<f64>() / (LAYERS - 2) as f64;
    let outside = [&sums[..2], &sums[sums.len() - 4..], &[step_us - sums.iter().sum::<f64>()]].concat();
    Ok(Timing { layer: (0..period).map(mean).collect(), outside, step: step_us })
}
