//! Gives each computation one spelling, without changing a bit of its result.

use std::collections::HashMap;

use ingot_ir::{Binary, DType, Function, Module, Node, Op, Type, Unary, Value};

use crate::{Fired, Rule};

const CAST: Op = Op::Unary(Unary::Cast);

pub fn run(module: &Module, fired: &mut Fired) -> Module {
    module.map(|function| {
        let mut current = function.clone();
        loop {
            let simplified = simplify(&current, fired);
            let next = simplified.without_dead_code();
            if next.node_count() < simplified.node_count() {
                fired.insert(Rule::DropDeadCode);
            }
            if next == current {
                return next;
            }
            current = next;
        }
    })
}

fn simplify(old: &Function, fired: &mut Fired) -> Function {
    let mut seen: HashMap<Node, Value> = HashMap::new();
    old.rebuild(|new, value, mut node| {
        // A result keeps its node, since the caller needs somewhere to find it.
        if let Some(operand) = identity(new, &node).filter(|_| !old.results.contains(&value)) {
            fired.insert(Rule::DropIdentity);
            return operand;
        }
        let mut apply = |rule, simpler: Option<Node>, node: &mut Node| {
            if let Some(simpler) = simpler {
                fired.insert(rule);
                *node = simpler;
            }
        };
        let is_only_user = old[value].operands.iter().all(|&operand| old.has_one_use(operand));
        apply(Rule::FoldRounding, fold_rounding(new, &node).filter(|_| is_only_user), &mut node);
        apply(Rule::DropWidening, drop_widening(new, &node), &mut node);
        apply(Rule::FoldConstants, fold_constants(new, &node), &mut node);
        apply(Rule::OrderOperands, order_operands(new, &node), &mut node);

        match seen.get(&node) {
            Some(&earlier) if node.op != Op::Param => {
                if !node.operands.is_empty() {
                    fired.insert(Rule::ShareSubexpression);
                }
                earlier
            }
            _ => {
                let kept = new.keep(node.clone());
                seen.insert(node, kept);
                kept
            }
        }
    })
}

fn constant(function: &Function, value: Value) -> Option<f32> {
    match function[value].op {
        Op::Const(constant) => Some(constant.get()),
        _ => None,
    }
}

fn identity(function: &Function, node: &Node) -> Option<Value> {
    let changes_nothing = match (&node.op, &node.operands[..]) {
        (Op::Unary(Unary::Cast) | Op::Slice { .. }, _) => true,
        (Op::Binary(Binary::Mul | Binary::Div), &[_, by]) => constant(function, by) == Some(1.0),
        _ => false,
    };
    node.operands.first().copied().filter(|&x| changes_nothing && function[x].ty == node.ty)
}

fn fold_rounding(function: &Function, node: &Node) -> Option<Node> {
    let exact = &function[*node.operands.first()?];
    let rounds_itself = exact.op.is_elementwise() || matches!(exact.op, Op::Reduce { .. } | Op::Linear);
    (node.op == CAST && rounds_itself && exact.ty.dtype == DType::F32)
        .then(|| Node { ty: node.ty, ..exact.clone() })
}

fn drop_widening(function: &Function, node: &Node) -> Option<Node> {
    let unwidened = |&operand: &Value| {
        let cast = &function[operand];
        if cast.op == CAST && cast.ty.dtype == DType::F32 { cast.operands[0] } else { operand }
    };
    let operands: Vec<Value> = node.operands.iter().map(unwidened).collect();
    (node.op.reads_any_type() && operands != node.operands).then(|| Node { operands, ..node.clone() })
}

fn fold_constants(function: &Function, node: &Node) -> Option<Node> {
    let value = match (&node.op, &node.operands[..]) {
        (Op::Unary(op), &[x]) => op.apply(constant(function, x)?),
        (Op::Binary(op), &[a, b]) => op.apply(constant(function, a)?, constant(function, b)?),
        _ => return None,
    };
    (node.ty == Type::SCALAR).then(|| Node { op: Op::Const(value.into()), operands: Vec::new(), ty: node.ty })
}

fn order_operands(function: &Function, node: &Node) -> Option<Node> {
    let (Op::Binary(op), &[a, b]) = (&node.op, &node.operands[..]) else { return None };
    let size = |value: Value| (function[value].ty.is_activation(), function[value].ty.cols);
    (op.commutes() && size(a) < size(b)).then(|| Node { operands: vec![b, a], ..node.clone() })
}
