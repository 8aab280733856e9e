//! Shares a model out among ranks, by rules on the kinds of ops.
//!
//! [`layout`] goes forwards, and finds the values that no rank need hold whole. The graph is then built again
//! backwards: each op asks its operands for the [`form`] that it needs, down to shards of the weights. Where an op
//! needs the whole of a value that is spread over the ranks, that takes a collective.

mod form;
mod layout;

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use ingot_ir::parallel::{Collective, MAX_RANKS};
use ingot_ir::{DType, Function, Input, Module, Node, Op, Value};
use itertools::Itertools;
use num_integer::gcd;

use self::form::Form;
use self::layout::Layout;

/// The module that each of `ranks` ranks runs. A refusal lists the sizes that would do.
pub fn shard(module: &Module, ranks: usize) -> Result<Module> {
    ensure!(
        (1..=MAX_RANKS).contains(&ranks),
        "--tensor-parallel-size is {ranks}, but must be from 1 to {MAX_RANKS}"
    );
    let (flat, calls) = module.inlined_where(|_| true);
    let is_done = |op: &Op| matches!(op, Op::Concat | Op::Collective { .. } | Op::Weight(_, Some(_)));
    ensure!(!flat.nodes().any(|(_, node)| is_done(&node.op)), "a module is sharded once, and before `merge`");

    let layouts = layout::of_each_value(&flat);
    let attempt = |ranks| Sharder::new(&flat, &layouts, ranks).finish();
    let Sharder { new, origins, .. } = attempt(ranks).with_context(|| {
        let sizes = (1..=MAX_RANKS).filter(|&ranks| attempt(ranks).is_ok()).join(", ");
        format!("--tensor-parallel-size {ranks} does not divide this model (the sizes that do: {sizes})")
    })?;

    // The layers become functions again, so that later passes still optimise each distinct one once.
    let mut layers = vec![BTreeSet::new(); calls.len()];
    for value in new.values().filter(|&value| !new[value].op.is_external() && !new.is_rematerialised(value)) {
        if let Some(call) = calls.iter().position(|call| call.contains(&origins[value.index()].index())) {
            layers[call].insert(value);
        }
    }
    Ok(Module { bucket: module.bucket, ..Module::outlined(&new, &layers) })
}

struct Sharder<'a> {
    old: &'a Function,
    layouts: &'a [Layout],
    ranks: usize,
    new: Function,
    /// For each new value, the old one that it is a form of.
    origins: Vec<Value>,
    built: HashMap<(Value, Form), Value>,
}

impl<'a> Sharder<'a> {
    fn new(old: &'a Function, layouts: &'a [Layout], ranks: usize) -> Self {
        Self { old, layouts, ranks, new: Function::default(), origins: Vec::new(), built: HashMap::new() }
    }

    fn finish(mut self) -> Result<Self> {
        // Taking these in order keeps the graph's own order, and the recursion within a layer.
        for (value, node) in self.old.nodes() {
            if node.op == Op::Param
                || (node.ty.is_activation() && self.layouts[value.index()] == Layout::Whole)
            {
                self.build(value, Form::Whole)?;
            }
        }
        self.new.results =
            self.old.results.iter().map(|&result| self.build(result, Form::Whole)).try_collect()?;
        Ok(self)
    }

    fn build(&mut self, value: Value, form: Form) -> Result<Value> {
        let form = form.simplified(self.old[value].ty);
        if let Some(&built) = self.built.get(&(value, form)) {
            return Ok(built);
        }
        let built = if form == Form::Whole { self.whole(value)? } else { self.apply(value, form)? };
        self.built.insert((value, form), built);
        Ok(built)
    }

    fn whole(&mut self, value: Value) -> Result<Value> {
        let (node, ranks) = (&self.old[value], self.ranks);
        let [all_reduce, all_gather] =
            [Collective::AllReduce, Collective::AllGather].map(|kind| Op::Collective { kind, ranks });
        match (&node.op, &node.operands[..], self.even_columns(value)) {
            _ if self.layouts[value.index()] == Layout::Summed => {
                let term = self.build(value, Form::Term)?;
                self.push(value, all_reduce, term, node.ty.dtype)
            }
            (.., Some(columns)) => {
                let own = self.build(value, columns)?;
                self.push(value, all_gather, own, node.ty.dtype)
            }
            // For a statistic of a whole row, the ranks need only exchange those of their own columns.
            (&Op::Reduce { kind, group }, &[x], _)
                if node.ty.cols == 1
                    && self.layouts[x.index()] == Layout::SIDE_BY_SIDE
                    && let Some(columns) = self.even_columns(x) =>
            {
                let own = self.build(x, columns)?;
                let own = self.push(value, Op::Reduce { kind, group: group / ranks }, own, DType::F32)?;
                let all = self.push(value, all_gather, own, DType::F32)?;
                self.push(value, Op::Reduce { kind, group: ranks }, all, node.ty.dtype)
            }
            _ => self.apply(value, Form::Whole),
        }
    }

    /// Each rank's columns, if the whole value is best gathered from them. Otherwise every rank computes it all.
    fn even_columns(&self, value: Value) -> Option<Form> {
        let node = &self.old[value];
        let is_embedding =
            node.op == Op::Gather && self.old[node.operands[1]].op == Op::Input(Input::TokenIds);
        let is_spread = node.ty.is_activation() && self.layouts[value.index()] == Layout::SIDE_BY_SIDE;
        form::even(node.ty.cols, self.ranks).ok().filter(|_| is_embedding || is_spread).map(Form::Columns)
    }

    /// Applies the value's own op to the forms of its operands that give this form of it.
    fn apply(&mut self, value: Value, form: Form) -> Result<Value> {
        let node = &self.old[value];
        let operands = match weight_name(self.old, node).filter(|_| form == Form::Term) {
            Some(name) => {
                self.operands(value, form).with_context(|| format!("cannot split the input of `{name}`"))?
            }
            None => self.operands(value, form)?,
        };
        let op = match (&node.op, form) {
            (Op::Weight(name, _), _) => Op::Weight(name.clone(), form.shard()),
            (&Op::Experts { count, .. }, Form::Columns(cut)) => Op::Experts { count, width: cut.width },
            (&Op::Dequantise { group, height }, Form::Rows(cut)) => Op::Dequantise {
                group,
                height: [cut.start, cut.width, cut.period].into_iter().fold(height, gcd),
            },
            // Its operand has just the columns that are wanted.
            (Op::Slice { .. }, Form::Columns(_)) => return Ok(operands[0]),
            (op, _) => op.clone(),
        };
        self.origins.push(value);
        Ok(self.new.push(op, &operands, form.shard().map_or(node.ty, |shard| shard.part_of(node.ty))))
    }

    fn operands(&mut self, value: Value, form: Form) -> Result<Vec<Value>> {
        let forms = form.of_operands(self.old, self.layouts, value, self.ranks)?;
        self.old[value].operands.iter().zip(forms).map(|(&operand, form)| self.build(operand, form)).collect()
    }

    fn push(&mut self, origin: Value, op: Op, operand: Value, dtype: DType) -> Result<Value> {
        let ty = op.infer(&[self.new[operand].ty], dtype)?;
        self.origins.push(origin);
        Ok(self.new.push(op, &[operand], ty))
    }
}

/// The tensor that a matmul multiplies by.
fn weight_name<'a>(function: &'a Function, matmul: &Node) -> Option<&'a str> {
    let &weight = matmul.operands.get(1).filter(|_| matmul.op.is_matmul())?;
    match &function[function.storage(weight).codes].op {
        Op::Weight(name, _) => Some(name),
        _ => None,
    }
}
