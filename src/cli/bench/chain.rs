//! Times a kernel as a model runs it: compiled by the usual passes, and chained to others like it.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ingot::codegen::{BEST, Builder, Nvrtc, generate};
use ingot::ir::launch::DeviceCode;
use ingot::ir::plan::PAGE_TOKENS;
use ingot::ir::{Bucket, DType, Plan, Tensor, Tracer};
use ingot::models::Weights;
use ingot::passes::{self, Options};
use ingot::runtime::bench::{self, Work};
use ingot::runtime::cuda::{CudaExecutor, Footprint, Gpu, LaunchOptions, Role};
use ingot::runtime::inspect::Inspect;
use ingot::runtime::step::{Executor, PoolOptions};

const VOCABULARY: usize = 256;
/// The links of a chain together read more than L2 holds.
const ROTATED_BYTES: usize = 200_000_000;
const LINKS: std::ops::RangeInclusive<usize> = 4..=32;
/// A timing is the median of this many, or of as many as start within the budget.
const REPEATS: usize = 15;
const BUDGET: Duration = Duration::from_millis(100);

pub struct Chain {
    plan: Plan,
    /// The positions that each sequence brings.
    sequences: Vec<Range<usize>>,
}

/// What one link adds to the chain, in nanoseconds.
pub struct Timing {
    pub ns: f64,
    /// Without the link's loop kernels.
    pub anchor_ns: f64,
    pub limit_ns: f64,
    pub flops: usize,
}

impl Chain {
    /// Traces a model of links that each read `bytes`. `link` takes its index and the previous link's result.
    pub fn new(
        gpu: &Gpu,
        dtype: DType,
        bucket: Bucket,
        sequences: Vec<Range<usize>>,
        [width, bytes]: [usize; 2],
        link: impl for<'t> Fn(&'t Tracer, usize, Tensor<'t>) -> Tensor<'t>,
    ) -> Result<Self> {
        let model = Tracer::new(dtype);
        let links = ROTATED_BYTES.div_ceil(bytes).clamp(*LINKS.start(), *LINKS.end());
        // Reading the first value twice gives it a kernel, which then makes every link's other inputs too.
        let first = random_rows(&model, "first", width);
        let last = (0..links).fold(first, |x, index| link(&model, index, x));
        let module = model.finish(
            (last.output_rows() + first.output_rows()).logits(model.weight("head", VOCABULARY, width)),
        )?;
        let plan = passes::compile(&module, &Options::new(gpu.target()?, vec![bucket]))?;
        Ok(Self { plan, sequences })
    }

    /// Compiles all the chains together, and then times each as it is asked for.
    pub fn time_all<'a>(
        gpu: &'a Gpu,
        chains: &'a [Chain],
    ) -> Result<impl Iterator<Item = Result<Timing>> + 'a> {
        let (target, nvrtc) = (gpu.target()?, Nvrtc::find(&ingot::cache_dir())?);
        let generated =
            chains.iter().map(|chain| generate(&chain.plan, &target, BEST)).collect::<Result<_>>()?;
        let codes =
            Builder::new(&nvrtc, target.sm.context("a GPU has a compute capability")?).build(generated)?;
        Ok(chains.iter().zip(codes).map(move |(chain, code)| chain.time(gpu, &code)))
    }

    fn time(&self, gpu: &Gpu, code: &DeviceCode) -> Result<Timing> {
        let (plan, schedule) = (&self.plan, &self.plan.schedules[0]);
        let lengths = self.sequences.iter().map(|positions| positions.end);
        let bytes = lengths.clone().map(|length| length.div_ceil(PAGE_TOKENS)).sum::<usize>()
            * plan.page_bytes().max(1);
        let pool = PoolOptions {
            context: lengths.max().unwrap_or(1),
            bytes: Some(bytes),
            gpu_memory_utilization: 1.0,
            poison: false,
        };
        let role = Role::Trial(Footprint::new(plan, code, pool.context));
        let mut executor = CudaExecutor::in_role(
            role,
            gpu.clone(),
            plan,
            code,
            &Weights::dummy(),
            pool,
            LaunchOptions::default(),
        )?;
        let step = bench::step_of(executor.capacity(), 0, self.sequences.iter().cloned())?;

        // The first and last links have other neighbours, and the head is no link.
        let anchored = |index: &usize| plan.kernels[schedule.calls[*index].kernel].anchor().is_some();
        let anchors: Vec<usize> = (0..schedule.calls.len()).filter(anchored).collect();
        let (middle, links) = (anchors[0] + 1..=anchors[anchors.len() - 3], (anchors.len() - 3) as f64);
        let (mut runs, start) = (Vec::new(), Instant::now());
        while runs.len() < REPEATS && (runs.is_empty() || start.elapsed() < BUDGET) {
            // The second step is the one that is timed, and finds the card busy.
            (0..2).try_for_each(|_| executor.launch(&step))?;
            (0..2).try_for_each(|_| executor.finish().map(drop))?;
            let times = executor.call_times(plan, code)?;
            let mean = |calls: &mut dyn Iterator<Item = usize>| {
                calls.map(|call| times[call].as_nanos() as f64).sum::<f64>() / links
            };
            runs.push((mean(&mut middle.clone()), mean(&mut middle.clone().filter(anchored))));
        }
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (ns, anchor_ns) = runs[runs.len() / 2];
        let kernel = &plan.kernels[schedule.calls[anchors[1]].kernel];
        let (limit_ns, flops) =
            (bench::kernel_limit_ns(kernel, &step, &gpu.target()?), Work::of(kernel, &step).flops);
        Ok(Timing { ns, anchor_ns, limit_ns, flops })
    }
}

/// An activation with unit variance.
pub fn random_rows<'t>(model: &'t Tracer, name: &str, width: usize) -> Tensor<'t> {
    model.weight(name, VOCABULARY, width).gather(model.token_ids()) * (width as f32).sqrt()
}
