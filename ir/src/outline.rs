//! Moves groups of nodes into functions, and back.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::{Function, Module, Op, Value};

/// A group of nodes as a function of its own.
pub struct Outlined {
    pub body: Function,
    /// The original values behind the body's parameters.
    pub arguments: Vec<Value>,
    /// The original values behind the body's results: those used outside the group.
    pub results: Vec<Value>,
}

impl Function {
    /// Whether the value is a constant, a `dequantise`, or arithmetic on weights alone. Such a value is never
    /// stored: each group that reads it gets a copy of the computation.
    pub fn is_rematerialised(&self, value: Value) -> bool {
        let node = &self[value];
        matches!(node.op, Op::Const(_) | Op::Dequantise { .. })
            || (node.op.is_elementwise() && !node.ty.is_activation())
    }

    /// Whether anything but the members of `group` reads `value`.
    pub fn escapes(&self, value: Value, group: &BTreeSet<Value>) -> bool {
        self.results.contains(&value) || self.users(value).any(|user| !group.contains(&user))
    }

    pub fn outline(&self, group: &BTreeSet<Value>) -> Outlined {
        let (mut copied, mut arguments) = (BTreeSet::new(), Vec::new());
        let mut pending: Vec<Value> = group.iter().rev().copied().collect();
        while let Some(value) = pending.pop() {
            if !group.contains(&value) && !self.is_rematerialised(value) {
                if !arguments.contains(&value) {
                    arguments.push(value);
                }
            } else if copied.insert(value) {
                pending.extend(self[value].operands.iter().rev());
            }
        }

        let mut body = Function::default();
        let mut inner: HashMap<Value, Value> = arguments
            .iter()
            .map(|&argument| (argument, body.push(Op::Param, &[], self[argument].ty)))
            .collect();
        for &value in &copied {
            self.copy_into(&mut body, value, &mut inner);
        }
        let results: Vec<Value> = group.iter().copied().filter(|&value| self.escapes(value, group)).collect();
        body.results = results.iter().map(|result| inner[result]).collect();
        Outlined { body, arguments, results }
    }

    /// Copies `value` and whatever it needs that `copies` lacks. Constants are copied at each use, so that
    /// equal computations come out as equal functions wherever their constants stood.
    fn copy_into(
        &self,
        into: &mut Function,
        value: Value,
        copies: &mut HashMap<Value, Value>,
    ) -> Option<Value> {
        let node = &self[value];
        if matches!(node.op, Op::Const(_)) {
            return None;
        }
        if let Some(&copy) = copies.get(&value) {
            return Some(copy);
        }
        let copy_operand = |&operand: &Value| {
            let copy = self.copy_into(into, operand, copies);
            copy.unwrap_or_else(|| into.keep(self[operand].clone()))
        };
        let operands: Vec<Value> = node.operands.iter().map(copy_operand).collect();
        let copy = into.push(node.op.clone(), &operands, node.ty);
        copies.insert(value, copy);
        Some(copy)
    }
}

impl Module {
    /// Replaces each group of `flat` with a call, in the order given. Equal groups share a function.
    ///
    /// A group may read only earlier groups, and nodes outside every group that do the same.
    pub fn outlined(flat: &Function, groups: &[BTreeSet<Value>]) -> Module {
        let mut module = Module::default();
        let mut copies = HashMap::new();
        let mut known: HashMap<Function, usize> = HashMap::new();
        for param in flat.params() {
            flat.copy_into(&mut module.main, param, &mut copies);
        }
        for group in groups {
            let Outlined { body, arguments, results } = flat.outline(group);
            let Some(&first) = results.first() else { continue };
            let callee = *known.entry(body).or_insert_with_key(|body| {
                module.functions.push(body.clone());
                module.functions.len() - 1
            });
            let main = &mut module.main;
            let arguments: Vec<Value> = arguments
                .iter()
                .filter_map(|&argument| flat.copy_into(main, argument, &mut copies))
                .collect();
            let call = main.push(Op::Call(callee), &arguments, flat[first].ty);
            copies.insert(first, call);
            for (index, &result) in results.iter().enumerate().skip(1) {
                copies.insert(result, main.push(Op::Result(index), &[call], flat[result].ty));
            }
        }
        module.main.results = flat
            .results
            .iter()
            .filter_map(|&result| flat.copy_into(&mut module.main, result, &mut copies))
            .collect();
        module
    }

    /// The main function with every call replaced by the callee's nodes.
    pub fn inlined(&self) -> Function {
        self.inlined_where(|_| true).0
    }

    /// The same for some of the calls, with the indices of the nodes that each of those became.
    pub fn inlined_where(&self, is_wanted: impl Fn(Value) -> bool) -> (Function, Vec<Range<usize>>) {
        let mut calls = Vec::new();
        let mut results: HashMap<Value, Vec<Value>> = HashMap::new();
        let flat = self.main.rebuild(|flat, value, node| match node.op {
            Op::Call(callee) if is_wanted(value) => {
                let (callee, first) = (&self.functions[callee], flat.node_count());
                let mut copies: HashMap<Value, Value> = callee.params().zip(node.operands).collect();
                for inner in callee.values() {
                    callee.copy_into(flat, inner, &mut copies);
                }
                calls.push(first..flat.node_count());
                let copy_result = |result: &Value| {
                    copies.get(result).copied().unwrap_or_else(|| flat.keep(callee[*result].clone()))
                };
                results.entry(value).or_insert(callee.results.iter().map(copy_result).collect())[0]
            }
            Op::Result(index) if let Some(results) = results.get(&self.main[value].operands[0]) => {
                results[index]
            }
            _ => flat.keep(node),
        });
        (flat, calls)
    }
}
