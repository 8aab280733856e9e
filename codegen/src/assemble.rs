//! Generates every launch of a plan, and compiles each distinct source once.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use ingot_ir::launch::{AttentionWork, DeviceCode, Launch, ScheduleCode};
use ingot_ir::plan::Schedule;
use ingot_ir::{DType, Function, Op, Plan, Target};
use itertools::Itertools;
use rayon::prelude::*;

use crate::attention::Attention;
use crate::loops;
use crate::matmul::Matmul;
use crate::matmul::tiling::Tiling;
use crate::nvrtc::{Compiled, Nvrtc};
use crate::program::Source;
use crate::sampling::Sampling;

/// Picks one of a matmul's tilings, which come most promising first.
pub type Chooser<'a> = &'a dyn Fn(&Matmul, &[Tiling]) -> Tiling;

/// A plan's CUDA sources, and its launches of them.
pub struct Generated {
    /// Indexed as the cubins will be.
    pub sources: Vec<String>,
    /// Has no cubins yet.
    pub code: DeviceCode,
}

/// Compiles a plan's kernels, in parallel. It needs no GPU.
pub fn compile(plan: &Plan, target: &Target, nvrtc: &Nvrtc) -> Result<DeviceCode> {
    compile_as(plan, target, target.sm.context("the CPU needs no device code")?, nvrtc)
}

/// Builds the kernels of `target` for a card of compute capability `sm`, so that one card can test another's.
pub fn compile_as(plan: &Plan, target: &Target, sm: u32, nvrtc: &Nvrtc) -> Result<DeviceCode> {
    let Generated { sources, code } = generate(plan, target, &|_, tilings| tilings[0])?;
    let cubins =
        sources.par_iter().with_max_len(1).map(|source| Ok(compile_source(source, sm, nvrtc)?.cubin));
    Ok(DeviceCode { cubins: cubins.collect::<Result<_>>()?, ..code })
}

/// The log holds ptxas's report of registers, shared memory and spills.
pub fn compile_source(source: &str, sm: u32, nvrtc: &Nvrtc) -> Result<Compiled> {
    let architecture = format!("--gpu-architecture=sm_{sm}{}", if sm == 90 { "a" } else { "" });
    let options = [&architecture, "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"];
    let t = std::time::Instant::now(); // EXPERIMENT
    let r = nvrtc.compile(
        source,
        ingot_kernels::HEADERS,
        &options
            .map(String::from)
            .into_iter()
            .chain(std::env::var("DEFS").unwrap_or_default().split_whitespace().map(|d| format!("-D{d}")))
            .collect_vec(),
    ); // EXPERIMENT
    if let Ok(dir) = std::env::var("DUMP") {
        let name = source
            .lines()
            .rev()
            .nth(1)
            .unwrap()
            .trim()
            .replace([' ', '<', '>', ',', '(', ')', ';'], "_")
            .split("_step")
            .next()
            .unwrap()
            .to_owned()
            + &source.len().to_string();
        std::fs::write(format!("{dir}/{name}.cu"), source)?;
        if let Ok(r) = &r {
            std::fs::write(format!("{dir}/{name}.cubin"), &r.cubin)?;
            eprintln!(
                "{name} {:?} {}",
                t.elapsed(),
                r.log
                    .lines()
                    .filter(|l| l.contains("Used")
                        || l.contains("serial")
                        || l.contains("warn")
                        || (l.contains("spill") && !l.contains(" 0 bytes spill st")))
                    .join(" ")
                    .replace("ptxas info    :", "")
            );
        }
    } // EXPERIMENT
    r
}

pub fn generate(plan: &Plan, target: &Target, choose: Chooser) -> Result<Generated> {
    let code = DeviceCode { overlaps: target.overlaps_launches(), ..DeviceCode::default() };
    let sampling = Sampling::new(plan.vocabulary, target);
    let mut generator = Generator { plan, target, choose, sampling, indices: HashMap::new(), code };
    for schedule in &plan.schedules {
        let code = generator.schedule(schedule)?;
        generator.code.schedules.push(code);
    }
    let sources =
        generator.indices.into_iter().sorted_by_key(|(_, index)| *index).map(|(text, _)| text).collect();
    Ok(Generated { sources, code: generator.code })
}

struct Generator<'a> {
    plan: &'a Plan,
    target: &'a Target,
    choose: Chooser<'a>,
    sampling: Sampling,
    /// Each distinct source's cubin.
    indices: HashMap<String, usize>,
    code: DeviceCode,
}

impl Generator<'_> {
    fn schedule(&mut self, schedule: &Schedule) -> Result<ScheduleCode> {
        let (bucket, target) = (schedule.bucket, self.target);
        let preamble = self.launch(self.sampling.preamble(bucket));
        let (mut kernels, mut attentions) = (BTreeMap::new(), Vec::new());
        for index in schedule.calls.iter().map(|call| call.kernel).unique() {
            let kernel = &self.plan.kernels[index];
            let sources = match checked_anchor(kernel)? {
                None => vec![loops::source(kernel, bucket)],
                Some(anchor) if kernel[anchor].op == Op::Linear => {
                    let matmul = Matmul::new(kernel, anchor, bucket)?;
                    let tilings = matmul.tilings(target);
                    ensure!(!tilings.is_empty(), "no tile of this kernel fits {target}:\n{kernel}");
                    vec![matmul.source(&(self.choose)(&matmul, &tilings), target)]
                }
                Some(anchor) => {
                    attentions.push_mut(Attention::new(kernel, anchor, bucket, target)?).sources()
                }
            };
            kernels.insert(index, self.launches(sources));
        }

        // All layers share one list of items, so it must suit the least capable.
        let works = attentions.iter().map(Attention::work);
        let attention = works.min_by_key(|work| work.prefill_tokens).unwrap_or(AttentionWork {
            decode_items: 1,
            unsplit_tokens: usize::MAX,
            decode_granule: 1,
            prefill_tokens: bucket.tokens,
        });
        let workspaces =
            attentions.iter().map(|layer| layer.workspace(attention.decode_items + bucket.outputs));
        for (scratch_bytes, counters) in workspaces.chain([(self.sampling.scratch_bytes(bucket), 1)]) {
            self.code.scratch_bytes = self.code.scratch_bytes.max(scratch_bytes);
            self.code.counters = self.code.counters.max(counters);
        }
        Ok(ScheduleCode {
            preamble,
            kernels,
            sampling: self.launches(self.sampling.sources(bucket)),
            attention,
        })
    }

    fn launches(&mut self, sources: Vec<Source>) -> Vec<Launch> {
        sources.into_iter().map(|source| self.launch(source)).collect()
    }

    fn launch(&mut self, Source { text, launch }: Source) -> Launch {
        let next = self.indices.len();
        Launch { cubin: *self.indices.entry(text).or_insert(next), ..launch }
    }
}

fn checked_anchor(kernel: &Function) -> Result<Option<ingot_ir::Value>> {
    let anchor = kernel.anchor();
    let dtype = anchor.map(|anchor| kernel[kernel[anchor].operands[0]].ty.dtype);
    ensure!(
        dtype != Some(DType::F32),
        "on a GPU the type must be bfloat16 or float16; float32 runs on the CPU"
    );
    Ok(anchor)
}
