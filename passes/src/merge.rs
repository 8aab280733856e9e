//! Turns projections of one input into slices of a single wider matmul.

use std::collections::HashMap;

use ingot_ir::{Function, Module, Op, Rows, Type, Value};

use crate::{Fired, Rule};

pub fn run(module: &Module, fired: &mut Fired) -> Module {
    let main = &module.main;
    // Stacking a weight that something else reads too would keep it in memory twice.
    let is_private =
        |weight: Value| matches!(main[weight].op, Op::Weight(_) | Op::Param) && main.has_one_use(weight);
    let merge_callee = |(index, callee): (usize, &Function)| {
        let is_private_param = |weight: Value| {
            let Some(position) = callee.params().position(|param| param == weight) else { return false };
            let mut calls = main.nodes().filter(|(_, node)| node.op == Op::Call(index));
            callee.has_one_use(weight) && calls.all(|(_, call)| is_private(call.operands[position]))
        };
        merge(callee, is_private_param, fired)
    };
    let functions = module.functions.iter().enumerate().map(merge_callee).collect();
    Module { bucket: module.bucket, functions, main: merge(main, is_private, fired) }
}

fn merge(old: &Function, is_private: impl Fn(Value) -> bool, fired: &mut Fired) -> Function {
    let projection = |value: Value| match old[value].operands[..] {
        [x, weight] if old[value].op == Op::Linear && is_private(weight) => Some((x, old[value].ty.dtype)),
        _ => None,
    };
    let mut params: HashMap<Value, Value> = HashMap::new();
    let mut slices: HashMap<Value, (Value, usize)> = HashMap::new();
    let merged = old.rebuild(|new, value, node| {
        if node.op == Op::Param {
            return *params.entry(value).or_insert(new.keep(node));
        }
        if let Some(key) = projection(value).filter(|_| !slices.contains_key(&value)) {
            let siblings: Vec<Value> = old.values().filter(|&other| projection(other) == Some(key)).collect();
            if siblings.len() > 1 {
                fired.insert(Rule::MergeProjections);
                let weights: Vec<Value> = (siblings.iter().map(|&sibling| old[sibling].operands[1]))
                    .map(|weight| {
                        params.get(&weight).copied().unwrap_or_else(|| new.keep(old[weight].clone()))
                    })
                    .collect();
                let cols = siblings.iter().map(|&sibling| old[sibling].ty.cols).sum();
                let stacked =
                    new.push(Op::Concat, &weights, Type { rows: Rows::Fixed(cols), ..new[weights[0]].ty });
                let product = new.push(Op::Linear, &[node.operands[0], stacked], Type { cols, ..node.ty });
                let mut start = 0;
                for sibling in siblings {
                    slices.insert(sibling, (product, start));
                    start += old[sibling].ty.cols;
                }
            }
        }
        match slices.get(&value) {
            Some(&(product, start)) => {
                new.push(Op::Slice { start, width: node.ty.cols }, &[product], node.ty)
            }
            None => new.keep(node),
        }
    });
    merged.without_dead_code()
}
