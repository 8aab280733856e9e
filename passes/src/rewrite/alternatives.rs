//! Takes a function into a saturated e-graph, and any selection of its alternatives back out.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use egg::{Id, Language, Runner, SimpleScheduler, StopReason};
use ingot_ir::{Binary, DType, Function, Op, Reduce, Value};

use super::rules::{self, EGraph, Term, Types};
use crate::Rule;

/// The term that computes a class in place of its original one.
pub type Selection = BTreeMap<Id, Term>;

pub struct Alternatives<'a> {
    function: &'a Function,
    values: Vec<Value>,
    egraph: EGraph,
    /// Each value's class.
    classes: Vec<Id>,
    originals: Selection,
}

impl<'a> Alternatives<'a> {
    pub fn new(function: &'a Function) -> Self {
        let mut egraph = EGraph::new(Types { opaque: function.nodes().map(|(_, node)| node.ty).collect() });
        let (mut classes, mut terms): (Vec<Id>, Vec<Term>) = Default::default();
        for (value, node) in function.nodes() {
            let operands: Vec<Id> = node.operands.iter().map(|operand| classes[operand.index()]).collect();
            let element = egraph.add(Term::Element(node.ty.dtype));
            let term = match (&node.op, &operands[..]) {
                (Op::Binary(Binary::Mul), &[a, b]) => Term::Mul([element, a, b]),
                (Op::Linear, &[x, weight]) => Term::Linear([element, x, weight]),
                (&Op::Reduce { kind: Reduce::Mean, group }, &[x]) if node.ty.dtype == DType::F32 => {
                    if node.ty.cols == 1 {
                        Term::RowMean(x)
                    } else {
                        Term::Mean([egraph.add(Term::Group(group)), x])
                    }
                }
                _ => Term::Opaque(value.index(), operands),
            };
            classes.push(egraph.add(term.clone()));
            terms.push(term);
        }

        // Limits by time would make the result depend on the machine.
        let runner: Runner<_, _> =
            (Runner::new(Types::default()).with_egraph(egraph).with_scheduler(SimpleScheduler))
                .with_node_limit(usize::MAX)
                .with_time_limit(Duration::MAX)
                .run(&rules::all());
        debug_assert!(matches!(runner.stop_reason, Some(StopReason::Saturated)));
        let egraph = runner.egraph;
        classes.iter_mut().for_each(|class| *class = egraph.find(*class));
        let terms = terms.into_iter().map(|term| term.map_children(|child| egraph.find(child)));
        // Where two values fell into one class, the earlier one's term cannot depend on the later.
        let originals = classes.iter().copied().zip(terms).rev().collect();
        Self { function, values: function.values().collect(), egraph, classes, originals }
    }

    /// Every term that a rule added to one of the function's own values.
    pub fn choices(&self) -> impl Iterator<Item = (Id, &Term)> {
        self.originals.iter().flat_map(|(&class, original)| {
            self.egraph[class].iter().filter(move |term| *term != original).map(move |term| (class, term))
        })
    }

    pub fn rule_behind(term: &Term) -> Rule {
        if matches!(term, Term::RowMean(_)) { Rule::SplitMean } else { Rule::DeferRowScale }
    }

    /// Names each rule of a selection, with the value that it replaces.
    pub fn describe(&self, selection: &Selection) -> Vec<String> {
        let names = self.function.value_names();
        let describe = |(class, term): (&Id, &Term)| {
            let name = &names[self.classes.iter().position(|other| other == class)?];
            let detail = match *term {
                Term::RowMean(means) => format!(" into {}", self.egraph[means].data.cols),
                _ => String::new(),
            };
            Some(format!("{} {name}{detail}", Self::rule_behind(term)))
        };
        selection.iter().filter_map(describe).collect()
    }

    pub fn extract(&self, selection: &Selection) -> Function {
        let (mut function, mut built) = (Function::default(), HashMap::new());
        let values: Vec<Value> = self
            .classes
            .iter()
            .map(|&class| self.build(class, selection, &mut function, &mut built))
            .collect();
        function.results = self.function.results.iter().map(|result| values[result.index()]).collect();
        function.without_dead_code()
    }

    fn build(
        &self,
        class: Id,
        selection: &Selection,
        into: &mut Function,
        built: &mut HashMap<Id, Value>,
    ) -> Value {
        if let Some(&value) = built.get(&class) {
            return value;
        }
        let ty = |class: Id| self.egraph[class].data;
        let mean = |group| Op::Reduce { kind: Reduce::Mean, group };
        let term =
            selection.get(&class).or(self.originals.get(&class)).unwrap_or(&self.egraph[class].nodes[0]);
        let (op, operands) = match term {
            Term::Mul([_, operands @ ..]) => (Op::Binary(Binary::Mul), &operands[..]),
            Term::Linear([_, operands @ ..]) => (Op::Linear, &operands[..]),
            Term::Mean([group, operands @ ..]) => (mean(ty(*group).cols), &operands[..]),
            Term::RowMean(x) => (mean(ty(*x).cols), term.children()),
            Term::Opaque(index, operands) => (self.function[self.values[*index]].op.clone(), &operands[..]),
            Term::Group(_) | Term::Element(_) => unreachable!("attributes are not operands"),
        };
        let operands: Vec<Value> =
            operands.iter().map(|&class| self.build(class, selection, into, built)).collect();
        let value = into.push(op, &operands, ty(class));
        built.insert(class, value);
        value
    }
}
