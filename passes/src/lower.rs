//! Writes fused modules down as a plan, in which every value has a place.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::plan::{CacheLayout, Call, Part, Place, Recipe, Schedule, Source};
use ingot_ir::{Bucket, DType, Function, Input, Module, Op, Plan, Value};

use crate::memory::Arena;

#[derive(Default)]
pub struct PlanBuilder {
    plan: Plan,
    weights: HashMap<Recipe, usize>,
    kernels: HashMap<Function, usize>,
    /// By the number that the model gave the cache.
    caches: HashMap<usize, usize>,
    /// The rows of the shortest table that token ids index.
    embedded_tokens: Option<usize>,
}

impl PlanBuilder {
    pub fn add(&mut self, fused: &Module, bucket: Bucket, arena: &Arena, estimated_ns: f64) -> Result<()> {
        let main = &fused.main;
        let mut places: BTreeMap<Value, Place> =
            arena.ranges.iter().map(|(&value, range)| (value, Place::Arena(range.start))).collect();
        let mut calls = Vec::new();
        for (call, node) in main.nodes() {
            let Op::Call(callee) = node.op else { continue };
            let kernel = &fused.functions[callee];
            ensure!(kernel.exchange().is_none() || kernel.node_count() == 2, "a collective shares no kernel");
            let mut arguments = Vec::new();
            for (&argument, param) in node.operands.iter().zip(kernel.params()) {
                let known = places.get(&argument).copied();
                arguments.push(known.map_or_else(|| self.place_external(main, argument, kernel, param), Ok)?);
            }

            self.note_tables(kernel, &arguments);

            let mut values: Vec<Value> =
                main.users(call).filter(|&user| matches!(main[user].op, Op::Result(_))).collect();
            values.push(call);
            values.sort();
            let mut results = Vec::new();
            for (value, &result) in values.into_iter().zip(&kernel.results) {
                // Only a cache has no place yet. Parameters come first in a kernel, so they index `arguments`.
                results.push(
                    *places.entry(value).or_insert_with(|| arguments[kernel[result].operands[0].index()]),
                );
            }
            calls.push(Call {
                kernel: intern(&mut self.kernels, &mut self.plan.kernels, kernel),
                arguments,
                results,
            });
        }

        let &[logits] = &main.results[..] else { bail!("a model must return only its logits") };
        let ty = main[logits].ty;
        ensure!(ty.dtype == DType::F32, "a model's logits must be f32, not {}", ty.dtype);
        ensure!(
            self.embedded_tokens.is_none_or(|rows| rows >= ty.cols),
            "a model has logits for {} tokens but embeds fewer",
            ty.cols
        );
        self.plan.vocabulary = ty.cols;
        self.plan.arena_bytes = self.plan.arena_bytes.max(arena.bytes());
        let logits = arena.ranges[&logits].start;
        self.plan.schedules.push(Schedule { bucket, calls, logits, estimated_ns: estimated_ns as u64 });
        Ok(())
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    /// Nothing checks an index on a GPU, so the plan records what its tables can take.
    fn note_tables(&mut self, kernel: &Function, arguments: &[Place]) {
        for (_, gather) in kernel.nodes().filter(|(_, node)| node.op == Op::Gather) {
            let limit = match arguments[gather.operands[1].index()] {
                Place::Input(Input::TokenIds) => &mut self.embedded_tokens,
                _ => &mut self.plan.positions,
            };
            *limit = limit.iter().copied().chain(kernel[gather.operands[0]].ty.fixed_rows()).min();
        }
    }

    /// `kernel` takes `value` as `param`.
    fn place_external(
        &mut self,
        main: &Function,
        value: Value,
        kernel: &Function,
        param: Value,
    ) -> Result<Place> {
        let node = &main[value];
        let part = |&weight: &Value| match (&main[weight].op, main[weight].ty.fixed_rows()) {
            (&Op::Weight(ref name, shard), Some(rows)) => Ok(Part { name: name.clone(), rows, shard }),
            (op, _) => bail!("a model cannot take its weights from `{op}`"),
        };
        let source = match &node.op {
            &Op::Input(input) => {
                if let Input::LongerThan(tokens) = input {
                    let first = *self.plan.longest_short.get_or_insert(tokens as usize);
                    ensure!(first == tokens as usize, "a model can have only one length in `longer_than`");
                }
                return Ok(Place::Input(input));
            }
            Op::Cache(number) => {
                let append = kernel.users(param).next().map(|user| &kernel[user].op);
                let Some(&Op::Append { head }) = append else { bail!("cache {number} is never appended to") };
                let caches = &mut self.plan.caches;
                return Ok(Place::Cache(*self.caches.entry(*number).or_insert_with(|| {
                    caches.push(CacheLayout {
                        dtype: node.ty.dtype,
                        heads: node.ty.cols / head,
                        head_size: head,
                    });
                    caches.len() - 1
                })));
            }
            Op::Table(values) => Source::Table(values.clone()),
            Op::Concat => Source::Stack(node.operands.iter().map(part).collect::<Result<_>>()?),
            _ => Source::Stack(vec![part(&value).context("a model takes no parameters")?]),
        };
        Ok(Place::Weight(intern(&mut self.weights, &mut self.plan.weights, &Recipe { ty: node.ty, source })))
    }
}

/// The index of `item` in `items`, where it is added if it is new.
fn intern<T: Clone + Eq + Hash>(indices: &mut HashMap<T, usize>, items: &mut Vec<T>, item: &T) -> usize {
    indices.get(item).copied().unwrap_or_else(|| {
        indices.insert(item.clone(), items.len());
        items.push(item.clone());
        items.len() - 1
    })
}
