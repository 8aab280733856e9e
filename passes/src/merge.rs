//! Turns projections of one input into slices of a single wider matmul.

use std::collections::HashMap;

use ingot_ir::{Function, Module, Op, Rows, Type, Value};
use itertools::Itertools;
use num_integer::gcd;

use crate::{Fired, Rule};

pub fn run(module: &Module, fired: &mut Fired) -> Module {
    let main = &module.main;
    // Stacking a weight that something else reads too would keep it in memory twice.
    let is_private =
        |weight: Value| matches!(main[weight].op, Op::Weight(..) | Op::Param) && main.has_one_use(weight);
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
    // Projections merge if they have equal keys.
    let projection = |value: Value| match old[value].operands[..] {
        [x, weight, ref routes @ ..] if old[value].op.is_matmul() => {
            let stored = old.storage(weight);
            let dtypes = stored.parts().map(|part| old[part].ty.dtype).collect_vec();
            let is_private = old.has_one_use(weight) && stored.parts().all(&is_private);
            is_private.then_some((&old[value].op, x, routes, old[value].ty.dtype, stored.group, dtypes))
        }
        _ => None,
    };
    let mut params: HashMap<Value, Value> = HashMap::new();
    let mut slices: HashMap<Value, (Value, usize)> = HashMap::new();
    let merged = old.rebuild(|new, value, node| {
        if node.op == Op::Param {
            return *params.entry(value).or_insert(new.keep(node));
        }
        if let Some(key) = projection(value).filter(|_| !slices.contains_key(&value)) {
            let siblings =
                old.values().filter(|&other| projection(other).as_ref() == Some(&key)).collect_vec();
            if siblings.len() > 1 {
                fired.insert(Rule::MergeProjections);
                let weights = siblings.iter().map(|&sibling| old[sibling].operands[1]).collect_vec();
                let stacked = stack(old, &weights, &params, new);
                let cols = siblings.iter().map(|&sibling| old[sibling].ty.cols).sum();
                let operands = [&[node.operands[0], stacked], &node.operands[2..]].concat();
                let product = new.push(node.op.clone(), &operands, Type { cols, ..node.ty });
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

/// Stacks weights of `old` in `new`. Scales and zeros are stacked as their codes are.
fn stack(old: &Function, weights: &[Value], params: &HashMap<Value, Value>, new: &mut Function) -> Value {
    let first = &old[weights[0]];
    let rows = weights.iter().filter_map(|&weight| old[weight].ty.fixed_rows());
    let (op, operands) = if let Op::Dequantise { group, .. } = first.op {
        // A partial block at the end of one weight shifts the blocks of the next.
        let height =
            weights.iter().map(|&weight| old.storage(weight).height).chain(rows.clone()).fold(0, gcd);
        let parts = |index: usize| weights.iter().map(|&weight| old[weight].operands[index]).collect_vec();
        let stacks = (0..first.operands.len()).map(|index| stack(old, &parts(index), params, new));
        (Op::Dequantise { group, height }, stacks.collect_vec())
    } else {
        let copy = |weight| params.get(weight).copied().unwrap_or_else(|| new.keep(old[*weight].clone()));
        (Op::Concat, weights.iter().map(copy).collect())
    };
    new.push(op, &operands, Type { rows: Rows::Fixed(rows.sum()), ..first.ty })
}
