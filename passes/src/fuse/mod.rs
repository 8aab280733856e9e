//! Partitions a module into kernels, by rules on the kinds of ops.
//!
//! Each matmul, attention and route anchors a kernel. Row ops first join the epilogue of the anchor that they follow
//! ([`epilogue`]). Those that cannot are loose: they join the anchor that needs them if that is legal and
//! cheaper, and form a loop kernel before it otherwise.

mod cost;
mod epilogue;

use std::collections::BTreeSet;

use ingot_ir::fused::{MAX_PROLOGUE_BYTES, MAX_PROLOGUE_ROWS, MAX_PROLOGUE_SPAN, MAX_TILE_SPAN};
use ingot_ir::{Bucket, DType, Function, Module, Op, Phase, Rows, Target, Value};

use self::cost::Costs;
use self::epilogue::{Anchored, Epilogues};
use crate::{Fired, Rule, Variant};

/// Kernels in the order that they run.
pub struct Partition {
    pub kernels: Vec<BTreeSet<Value>>,
    /// The estimated time of a full step.
    pub ns: f64,
    /// What choices go by: the time, and any penalty for the kernels.
    pub price: f64,
    pub fired: Fired,
}

pub fn run(
    module: &Module,
    bucket: Bucket,
    target: &Target,
    variant: Variant,
    fired: &mut Fired,
) -> (Module, f64) {
    let flat = module.inlined().without_dead_code();
    let partition = partition(&flat, bucket, target, variant);
    fired.extend(partition.fired);
    (Module { bucket: Some(bucket), ..Module::outlined(&flat, &partition.kernels) }, partition.ns)
}

/// The cheapest partition of a function that makes no calls.
pub fn partition(function: &Function, bucket: Bucket, target: &Target, variant: Variant) -> Partition {
    // A reduction in an epilogue saves a kernel but needs wide tiles, which may leave cores idle. Only the
    // whole partition shows which matters more, so try a cap at each group size that occurs.
    let groups = function.nodes().filter_map(|(_, node)| match node.op {
        Op::Reduce { group, .. } if group <= MAX_TILE_SPAN && variant.allows(Rule::ReduceInEpilogue) => {
            Some(group)
        }
        _ => None,
    });
    let partition = |widest_group| {
        let epilogues = Epilogues::grow(function, widest_group);
        Fuser::new(Costs { function, bucket, target }, variant, &epilogues).finish()
    };
    let others = groups.collect::<BTreeSet<usize>>().into_iter().map(partition);
    others.fold(partition(0), |best, other| if other.price < best.price { other } else { best })
}

struct Fuser<'a> {
    function: &'a Function,
    costs: Costs<'a>,
    variant: Variant,
    epilogues: &'a Epilogues,
    /// Loose nodes that are in no kernel yet.
    unplaced: BTreeSet<Value>,
    partition: Partition,
}

impl<'a> Fuser<'a> {
    fn new(costs: Costs<'a>, variant: Variant, epilogues: &'a Epilogues) -> Self {
        let partition =
            Partition { kernels: Vec::new(), ns: 0.0, price: 0.0, fired: epilogues.fired.clone() };
        Self {
            function: costs.function,
            costs,
            variant,
            epilogues,
            unplaced: epilogues.loose.clone(),
            partition,
        }
    }

    fn finish(mut self) -> Partition {
        let penalty_ns = self.variant.kernel_penalty_ns();
        for (index, anchored) in self.epilogues.anchored.iter().enumerate() {
            let needed = self.unplaced_ancestors(&anchored.nodes);
            let joined: BTreeSet<Value> = anchored.nodes.union(&needed).copied().collect();
            let apart_ns = || {
                let loops =
                    self.by_extent(&needed).map(|nodes| self.costs.kernel_ns(&nodes, None) + penalty_ns);
                loops.sum::<f64>() + self.costs.kernel_ns(&anchored.nodes, Some(anchored))
            };
            let rule = self.rule_for_joining(anchored, &needed, &joined);
            match rule.filter(|&rule| self.variant.allows(rule)) {
                Some(rule) if self.costs.kernel_ns(&joined, Some(anchored)) < apart_ns() => {
                    self.partition.fired.insert(rule);
                    self.emit(joined, Some(anchored));
                }
                _ => {
                    self.emit_loops(&self.with_passengers(needed, index));
                    self.emit(anchored.nodes.clone(), Some(anchored));
                }
            }
        }
        self.emit_loops(&self.unplaced.clone());
        let price = self.partition.ns + penalty_ns * self.partition.kernels.len() as f64;
        Partition { price, ..self.partition }
    }

    fn unplaced_ancestors(&self, nodes: &BTreeSet<Value>) -> BTreeSet<Value> {
        let (mut found, mut frontier) = (BTreeSet::new(), Vec::from_iter(nodes.iter().copied()));
        while let Some(value) = frontier.pop() {
            let operands = self.function[value]
                .operands
                .iter()
                .flat_map(|&operand| self.function.storage(operand).parts());
            frontier
                .extend(operands.filter(|operand| self.unplaced.contains(operand) && found.insert(*operand)));
        }
        found
    }

    /// The rule, if any, under which the `needed` loose nodes can run inside the anchor's kernel.
    fn rule_for_joining(
        &self,
        anchored: &Anchored,
        needed: &BTreeSet<Value>,
        joined: &BTreeSet<Value>,
    ) -> Option<Rule> {
        let (function, Costs { bucket, target, .. }) = (self.function, self.costs);
        let anchor = &function[anchored.anchor];
        // Many blocks repeat this work, so none of it can be stored for other kernels.
        let is_private =
            |&value: &Value| !function.escapes(value, joined) && self.extent(value) == anchor.ty.rows;
        // Nor can each of them afford to gather single columns.
        let permutes = target.sm.is_some() && needed.iter().any(|&value| function[value].op == Op::Permute);
        if needed.is_empty() || !needed.iter().all(is_private) || permutes {
            return None;
        }
        let input = anchor.operands[0];
        match anchor.op {
            // In a longer chunk, one token's block would read keys that another's has yet to append.
            Op::Attention { head, .. } if bucket.phase == Phase::Decode => {
                let is_local =
                    |&value: &Value| !matches!(function[value].op, Op::Reduce { group, .. } if group > head);
                needed.iter().all(is_local).then_some(Rule::JoinAttentionPrologue)
            }
            Op::Linear if needed.contains(&input) => {
                let ty = function[input].ty;
                // Only the narrow main loop has a prologue, and it multiplies in 16 bits.
                let is_fp8 = function.stored_type(input).dtype == DType::E4M3;
                let fits = bucket.rows(ty.rows) <= MAX_PROLOGUE_ROWS
                    && !is_fp8
                    && bucket.bytes(ty) <= MAX_PROLOGUE_BYTES
                    && anchored.footprints.values().all(|footprint| footprint.span() <= MAX_PROLOGUE_SPAN);
                (fits || target.sm.is_none()).then_some(Rule::JoinPrologue)
            }
            Op::Linear => Some(Rule::JoinBeside),
            // A tile's rows are scattered, so it gathers no statistics of them.
            Op::Experts { .. } if !needed.contains(&input) => {
                let is_local = |&value: &Value| !matches!(function[value].op, Op::Reduce { .. });
                needed.iter().all(is_local).then_some(Rule::JoinBeside)
            }
            _ => None,
        }
    }

    /// A loop over tokens that has to run before anchor `index` takes along whatever else is ready by then.
    fn with_passengers(&self, mut needed: BTreeSet<Value>, index: usize) -> BTreeSet<Value> {
        let is_per_token = |value: &&Value| self.extent(**value) == Rows::Tokens;
        if needed.iter().any(|value| is_per_token(&value)) {
            let is_ready = |value: &&Value| self.epilogues.last_needed[value.index()] < Some(index);
            needed.extend(self.unplaced.iter().filter(is_per_token).filter(is_ready));
        }
        needed
    }

    /// What a kernel that computes `value` loops over.
    fn extent(&self, value: Value) -> Rows {
        if self.function[value].ty.rows == Rows::Outputs { Rows::Outputs } else { Rows::Tokens }
    }

    /// Outputs are gathered from tokens and never the reverse, so this order is always valid.
    fn by_extent(&self, nodes: &BTreeSet<Value>) -> impl Iterator<Item = BTreeSet<Value>> + use<> {
        let (tokens, outputs) = nodes.iter().partition(|&&value| self.extent(value) == Rows::Tokens);
        [tokens, outputs].into_iter().filter(|nodes: &BTreeSet<Value>| !nodes.is_empty())
    }

    fn emit_loops(&mut self, nodes: &BTreeSet<Value>) {
        for nodes in self.by_extent(nodes) {
            self.partition.fired.insert(Rule::FormLoop);
            self.emit(nodes, None);
        }
    }

    fn emit(&mut self, nodes: BTreeSet<Value>, anchored: Option<&Anchored>) {
        nodes.iter().for_each(|value| _ = self.unplaced.remove(value));
        self.partition.ns += self.costs.kernel_ns(&nodes, anchored);
        self.partition.kernels.push(nodes);
    }
}
