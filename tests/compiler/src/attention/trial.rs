//! Runs steps of a [`Tally`] on the GPU, and checks some rows of each.

use std::ops::Range;

use fastrand::Rng;
use ingot_codegen::{BEST, Builder, generate};
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::{PAGE_TOKENS, Place};
use ingot_ir::{Bucket, DType, Op, Plan, Target};
use ingot_models::decode;
use ingot_passes::Pass;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot_runtime::inspect::Inspect;
use ingot_runtime::step::{Executor, Output, PoolOptions, Step, Token};
use itertools::{Itertools, iproduct};

use super::tally::{HEAD, Tally, random_tokens};
use crate::gpu::targets;
use crate::kernels::NVRTC;
use crate::plans::plan_without;

/// How many rows of a step are checked, besides its last.
const SAMPLED_ROWS: usize = 7;

/// A model, compiled for one target.
pub struct Case {
    pub model: Tally,
    target: Target,
    plan: Plan,
    code: DeviceCode,
}

impl Case {
    /// Each model for each target. They share many kernels, which compile once.
    pub fn compile(models: Vec<Tally>, buckets: impl Fn(Tally) -> Vec<Bucket>) -> Vec<Self> {
        let plans = iproduct!(models, targets())
            .map(|(model, target)| {
                (model, target, plan_without(&model.trace(), target, buckets(model), &[Pass::Memory]))
            })
            .collect_vec();
        let generated = plans.iter().map(|(_, target, plan)| generate(plan, target, BEST).unwrap());
        let codes = Builder::new(&NVRTC, targets()[0].sm.unwrap()).build(generated.collect()).unwrap();
        plans
            .into_iter()
            .zip(codes)
            .map(|((model, target, plan), code)| Self { model, target, plan, code })
            .collect()
    }

    /// With no number of pages, the pool fills the card, but for a share that is left to other tests.
    pub fn load(&self, context: usize, pages: Option<usize>) -> Trial<'_> {
        let bytes = pages.map(|pages| pages * self.plan.page_bytes());
        let pool = PoolOptions { context, bytes, gpu_memory_utilization: 0.8, poison: true };
        let (gpu, weights) = (Gpu::open().unwrap(), Tally::weights());
        let executor =
            CudaExecutor::new(gpu, &self.plan, &self.code, &weights, pool, LaunchOptions::default());
        Trial { case: self, executor: executor.unwrap(), rng: Rng::with_seed(0) }
    }
}

pub struct Trial<'a> {
    case: &'a Case,
    executor: CudaExecutor,
    rng: Rng,
}

pub struct Sequence {
    tokens: Vec<usize>,
    pages: Vec<u32>,
}

impl Trial<'_> {
    /// They have the pool's last pages, in no order, except that the last sequence ends in the very last.
    pub fn sequences(&mut self, batch: usize, length: usize) -> Vec<Sequence> {
        let (end, each) = (self.executor.capacity().pages, length.div_ceil(PAGE_TOKENS));
        let mut pages = (end - batch * each..end).map(|page| page as u32).collect_vec();
        self.rng.shuffle(&mut pages[..batch * each - 1]);
        let sequence =
            |pages: &[u32]| Sequence { tokens: random_tokens(length, &mut self.rng), pages: pages.to_vec() };
        pages.chunks(each).map(sequence).collect()
    }

    /// Runs these positions of each sequence as one step.
    pub fn check_step(&mut self, bucket: usize, sequences: &[Sequence], positions: Range<usize>) {
        let mut step = Step { bucket, ..Step::default() };
        for Sequence { tokens, pages } in sequences {
            let tokens = tokens[positions.clone()].iter().map(|&token| Token::Known(token as u32));
            step.push_chunk(tokens, positions.start, &pages[..positions.end.div_ceil(PAGE_TOKENS)]);
        }
        let last = step.tokens.len() - 1;
        step.outputs.push(Output { row: last, ..Output::default() });
        self.executor.launch(&step).unwrap();
        self.executor.finish().unwrap();

        let Case { model, target, .. } = self.case;
        let last_place = if model.dtype == DType::F16 { 1.0 / 1024.0 } else { 1.0 / 128.0 };
        for row in [(); SAMPLED_ROWS].map(|()| self.rng.usize(..=last)).into_iter().chain([last]).unique() {
            let (sequence, position) = (row / positions.len(), positions.start + row % positions.len());
            let expected = model.attend(&sequences[sequence].tokens[..=position]);
            for (col, (actual, expected)) in self.result(bucket, row).into_iter().zip_eq(expected).enumerate()
            {
                assert!(
                    (actual - expected).abs() <= last_place * expected,
                    "{model:?} on {target}, in bucket {bucket} with {} × {positions:?}: head {} of sequence \
                     {sequence} at {position} has {actual}, not {expected}",
                    sequences.len(),
                    col / HEAD,
                );
            }
        }
    }

    /// A row of attention's result. The arena still holds it, since no activations share bytes.
    fn result(&self, bucket: usize, row: usize) -> Vec<f32> {
        let Case { model, plan, .. } = self.case;
        let attends =
            |kernel: usize| plan.kernels[kernel].nodes().any(|(_, it)| matches!(it.op, Op::Attention { .. }));
        let calls = plan.schedules[bucket].calls.iter().filter(|call| attends(call.kernel));
        let offset = |place: &Place| if let Place::Arena(offset) = *place { Some(offset) } else { None };
        let start = calls.flat_map(|call| &call.results).filter_map(offset).exactly_one().ok().unwrap();
        let mut bytes = vec![0; model.heads * HEAD * model.dtype.bytes()];
        self.executor.read_arena(start + row * bytes.len(), &mut bytes).unwrap();
        decode(model.dtype, &bytes)
    }
}
