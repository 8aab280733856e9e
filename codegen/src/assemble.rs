//! Generates every launch of a plan, and the distinct sources that they run.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use ingot_ir::launch::{AttentionWork, DeviceCode, Launch, ScheduleCode};
use ingot_ir::parallel::{Collective, Exchange};
use ingot_ir::plan::{Call, Schedule};
use ingot_ir::{Bucket, DType, Function, Numerics, Op, Plan, Target, Value};
use itertools::Itertools;

use crate::attention::Attention;
use crate::attention_kernel::AttentionChooser;
use crate::cubins::OPTIONS;
use crate::matmul::tiling::Tiling;
use crate::matmul::{Lists, Matmul};
use crate::program::Source;
use crate::sampling::Sampling;
use crate::tiled::Tiled;
use crate::{all_gather, loops, route};

/// Picks one of a matmul's tilings, which come most promising first.
pub type Chooser<'a> = &'a dyn Fn(&Matmul, &[Tiling]) -> Tiling;

pub const BEST: Chooser = &|_, tilings| tilings[0];

/// A plan's CUDA sources, and its launches of them.
pub struct Generated {
    /// Indexed as the cubins will be.
    pub sources: Vec<String>,
    /// Has no cubins yet.
    pub code: DeviceCode,
}

pub fn generate(plan: &Plan, target: &Target, choose: Chooser) -> Result<Generated> {
    generate_with(plan, target, choose, &|_, kernels| kernels[0])
}

/// As [`generate`], with a say in attention's kernels too.
pub fn generate_with(
    plan: &Plan,
    target: &Target,
    choose: Chooser,
    attend: AttentionChooser,
) -> Result<Generated> {
    let code = DeviceCode { overlaps: target.overlaps_launches(), ..DeviceCode::default() };
    let sampling = Sampling::new(plan.vocabulary, plan.numerics, target);
    let mut generator = Generator { plan, target, choose, attend, sampling, indices: HashMap::new(), code };
    for schedule in &plan.schedules {
        let code = generator.schedule(schedule)?;
        generator.code.schedules.push(code);
    }
    generator.code.settle = generator.launch(Sampling::settle());
    let sources =
        generator.indices.into_iter().sorted_by_key(|(_, index)| *index).map(|(text, _)| text).collect();
    Ok(Generated { sources, code: generator.code })
}

struct Generator<'a> {
    plan: &'a Plan,
    target: &'a Target,
    choose: Chooser<'a>,
    attend: AttentionChooser<'a>,
    sampling: Sampling,
    /// Each distinct source's cubin.
    indices: HashMap<String, usize>,
    code: DeviceCode,
}

impl Generator<'_> {
    fn schedule(&mut self, schedule: &Schedule) -> Result<ScheduleCode> {
        let (bucket, numerics, target) = (schedule.bucket, self.plan.numerics, self.target);
        let preamble = self.launch(self.sampling.preamble(bucket));
        let (mut kernels, mut attentions) = (BTreeMap::new(), Vec::new());
        for index in schedule.calls.iter().map(|call| call.kernel).unique() {
            let kernel = &self.plan.kernels[index];
            let sources =
                match (checked_anchor(kernel)?, Tiled::new(kernel, bucket, numerics, target, self.choose)?) {
                    _ if let Some(exchange) = kernel.exchange() => self.after(exchange, kernel, bucket),
                    (None, _) => vec![loops::source(kernel, bucket, numerics, target)],
                    (_, Some(Tiled { mut matmul, chosen, .. })) => {
                        // A step that `verify` cuts short samples between two kernels that share their lists.
                        let offset = self.sampling.scratch_bytes(bucket).div_ceil(size_of::<f32>());
                        matmul.set_lists(Lists { offset, are_made: self.follows_experts(schedule, index) });
                        self.code.scratch_bytes = self.code.scratch_bytes.max(matmul.scratch_bytes());
                        matmul.sources(&chosen, target)
                    }
                    (Some(anchor), None) if matches!(kernel[anchor].op, Op::Route { .. }) => {
                        vec![route::source(kernel, anchor, bucket)?]
                    }
                    (Some(anchor), None) => attentions
                        .push_mut(Attention::new(kernel, anchor, bucket, numerics, target)?.with(self.attend))
                        .sources(),
                };
            kernels.insert(index, self.launches(sources));
        }

        // All layers share one list of items, so it must suit the least capable.
        let works = attentions.iter().map(Attention::work);
        let attention = works
            .reduce(|a, b| AttentionWork {
                decode_items: a.decode_items.min(b.decode_items),
                prefill_tokens: a.prefill_tokens.min(b.prefill_tokens),
                least_shared_tokens: b.least_shared_tokens.and(a.least_shared_tokens),
                ..a
            })
            .unwrap_or(AttentionWork {
                has_decodes: true,
                decode_items: 1,
                unsplit_tokens: usize::MAX,
                decode_granule: 1,
                prefill_items: 1,
                prefill_tokens: bucket.tokens,
                least_shared_tokens: None,
            });
        let code = &mut self.code;
        code.scratch_bytes = code.scratch_bytes.max(self.sampling.scratch_bytes(bucket));
        for layer in &attentions {
            let (mailbox_bytes, counters) = layer.workspace(attention.most_places(bucket.outputs));
            (code.mailbox_bytes, code.counters) =
                (code.mailbox_bytes.max(mailbox_bytes), code.counters.max(counters));
        }
        Ok(ScheduleCode {
            preamble,
            kernels,
            sampling: self.launches(self.sampling.sources(bucket)),
            attention,
        })
    }

    /// Whether the call before each call of this kernel is an `experts` with the same routes.
    fn follows_experts(&self, schedule: &Schedule, kernel: usize) -> bool {
        let routes = |call: &Call| {
            let kernel = &self.plan.kernels[call.kernel];
            Some(call.arguments[kernel.routing(kernel.anchor()?)?.routes.index()])
        };
        let previous = [None].into_iter().chain(schedule.calls.iter().map(routes));
        let mut calls = schedule.calls.iter().zip(previous).filter(|(call, _)| call.kernel == kernel);
        calls.all(|(call, previous)| previous.is_some() && previous == routes(call))
    }

    /// What must follow a collective.
    fn after(&mut self, exchange: Exchange, kernel: &Function, bucket: Bucket) -> Vec<Source> {
        if exchange.collective == Collective::AllReduce {
            return Vec::new();
        }
        self.code.scratch_bytes =
            self.code.scratch_bytes.max(exchange.ranks * bucket.bytes(exchange.operand));
        vec![all_gather::source(kernel, exchange, bucket)]
    }

    fn launches(&mut self, sources: Vec<Source>) -> Vec<Launch> {
        sources.into_iter().map(|source| self.launch(source)).collect()
    }

    fn launch(&mut self, Source { text, launch }: Source) -> Launch {
        // The compiler would fuse different products and sums in kernels of different shapes.
        let text = if self.plan.numerics == Numerics::Fast {
            text
        } else {
            format!("{OPTIONS}--fmad=false\n{text}")
        };
        let next = self.indices.len();
        Launch { cubin: *self.indices.entry(text).or_insert(next), ..launch }
    }
}

fn checked_anchor(kernel: &Function) -> Result<Option<Value>> {
    let anchor = kernel.anchor();
    let multiplies =
        anchor.filter(|&anchor| !matches!(kernel[anchor].op, Op::Route { .. } | Op::Collective { .. }));
    let dtype = multiplies.map(|anchor| kernel[kernel[anchor].operands[0]].ty.dtype);
    ensure!(
        dtype != Some(DType::F32),
        "on a GPU the type must be bfloat16 or float16; float32 runs on the CPU"
    );
    Ok(anchor)
}
