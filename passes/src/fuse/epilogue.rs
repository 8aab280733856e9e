//! Grows each anchor's epilogue forwards, as far as is legal and worthwhile.

use std::collections::{BTreeMap, BTreeSet};

use ingot_ir::fused::{ATTENTION_GROUP, Footprint};
use ingot_ir::{Function, Node, Op, Value};
use itertools::Itertools;

use crate::{Fired, Rule};

/// An anchor and its epilogue.
pub struct Anchored {
    pub anchor: Value,
    pub nodes: BTreeSet<Value>,
    /// Empty unless the anchor is a matmul.
    pub footprints: BTreeMap<Value, Footprint>,
}

pub struct Epilogues {
    /// In the order that they run.
    pub anchored: Vec<Anchored>,
    /// Row ops that are in no epilogue.
    pub loose: BTreeSet<Value>,
    /// For each value, the last of `anchored` that it depends on.
    pub last_needed: Vec<Option<usize>>,
    pub fired: Fired,
}

impl Epilogues {
    /// No epilogue reduces more than `widest_group` columns.
    pub fn grow(function: &Function, widest_group: usize) -> Self {
        let mut all = Self {
            anchored: Vec::new(),
            loose: BTreeSet::new(),
            last_needed: Vec::new(),
            fired: Fired::new(),
        };
        for (value, node) in function.nodes() {
            let mut last = node.operands.iter().filter_map(|operand| all.last_needed[operand.index()]).max();
            if node.op.is_anchor() {
                last = Some(all.anchored.len());
                let mut footprints = BTreeMap::new();
                footprints.extend(Footprint::of(function, value, &footprints).map(|whole| (value, whole)));
                all.anchored.push(Anchored { anchor: value, nodes: [value].into(), footprints });
            } else if !node.op.is_external() && node.op != Op::Concat && !function.is_rematerialised(value) {
                let is_too_wide = matches!(node.op, Op::Reduce { group, .. } if group > widest_group);
                match last.filter(|_| !is_too_wide).and_then(|index| all.join(function, value, index)) {
                    Some(rule) => all.fired.insert(rule),
                    None => all.loose.insert(value),
                };
            }
            all.last_needed.push(last);
        }
        (0..all.anchored.len()).for_each(|index| all.retract(function, index));
        all
    }

    fn join(&mut self, function: &Function, value: Value, index: usize) -> Option<Rule> {
        let (node, anchored) = (&function[value], &mut self.anchored[index]);
        let is_available = |operand: &Value| {
            anchored.nodes.contains(operand) || self.last_needed[operand.index()] < Some(index)
        };
        if !node.operands.iter().all(is_available) {
            return None;
        }
        let anchor = &function[anchored.anchor];
        let rule = if anchor.op.is_matmul() {
            anchored.footprints.insert(value, Footprint::of(function, value, &anchored.footprints)?);
            if matches!(node.op, Op::Reduce { .. }) { Rule::ReduceInEpilogue } else { Rule::JoinEpilogue }
        } else {
            rule_after_attention(anchor, node)?
        };
        anchored.nodes.insert(value);
        Some(rule)
    }

    /// Growth also takes in the first ops of things that it cannot finish, such as the squares of a norm.
    /// Hands each of those back to its loose users if the epilogue then stores fewer bytes.
    fn retract(&mut self, function: &Function, index: usize) {
        let Anchored { anchor, nodes, .. } = &mut self.anchored[index];
        for value in nodes.clone().into_iter().rev().filter(|value| value != anchor) {
            if function.results.contains(&value)
                || !function.users(value).all(|user| self.loose.contains(&user))
            {
                continue;
            }
            let operands = function[value].operands.iter().copied().unique();
            let newly_stored =
                operands.filter(|operand| nodes.contains(operand) && !function.escapes(*operand, nodes));
            let row_bytes = |value: Value| function[value].ty.row_bytes();
            if newly_stored.map(row_bytes).sum::<usize>() < row_bytes(value) {
                nodes.remove(&value);
                self.loose.insert(value);
                self.fired.insert(Rule::LeaveEpilogue);
            }
        }
    }
}

/// Attention's epilogue has a value for each column, or for each small group inside a head.
fn rule_after_attention(anchor: &Node, node: &Node) -> Option<Rule> {
    let Op::Attention { head, .. } = anchor.op else { return None };
    let is_per_group =
        head.is_multiple_of(ATTENTION_GROUP) && node.ty.cols * ATTENTION_GROUP == anchor.ty.cols;
    match node.op {
        Op::Reduce { group: ATTENTION_GROUP, .. } if is_per_group => Some(Rule::ReduceInAttentionEpilogue),
        Op::Unary(_) | Op::Binary(_) if is_per_group || node.ty.cols == anchor.ty.cols => {
            Some(Rule::JoinAttentionEpilogue)
        }
        _ => None,
    }
}
