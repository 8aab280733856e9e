//! Chooses among equivalent forms of each function by what they cost once fused.
//!
//! egg's own extractors price a tree, node by node. What a form costs here depends on the kernels that it
//! fuses into, perhaps with the previous layer, so each candidate is priced by fusing the whole module.

mod alternatives;
mod fp8;
mod rules;

use std::collections::BTreeMap;

use egg::Id;
use ingot_ir::{Bucket, Module, Op, Target};
use itertools::Itertools;

use self::alternatives::{Alternatives, Selection};
use self::rules::Term;
use crate::{Fired, Variant, fuse};

/// A rewrite changes rounding, so it has to gain more than the cost model's own rounding does.
const LEAST_GAIN_NS: f64 = 10.0;

/// Choices further apart than this, in the function's order, are taken not to affect each other.
const NEIGHBOURS: usize = 3;

/// One of the equivalent forms of a function that were priced.
#[derive(Clone, Debug)]
pub struct Form {
    /// As the text form names it.
    pub function: String,
    /// Each rule that it applies, and where. The original has none.
    pub rewrites: Vec<String>,
    /// The estimated time of a step through two of each layer.
    pub ns: f64,
    pub is_chosen: bool,
}

pub fn run(
    module: &Module,
    bucket: Bucket,
    target: &Target,
    variant: Variant,
    fired: &mut Fired,
) -> (Module, Vec<Form>) {
    let fused = |module: &Module| {
        fuse::partition(&shortened(module).inlined().without_dead_code(), bucket, target, variant)
    };
    let module = &fp8::settle(module, bucket, target, variant, fired);
    let (mut best, mut forms) = (module.clone(), Vec::new());
    for (index, function) in module.functions.iter().chain([&module.main]).enumerate() {
        let alternatives = Alternatives::new(function);
        let with = |selection: &Selection| {
            let mut candidate = best.clone();
            *candidate.functions.get_mut(index).unwrap_or(&mut candidate.main) =
                alternatives.extract(selection);
            candidate
        };
        let mut partitions = BTreeMap::new();
        let choices =
            alternatives.choices().filter(|(_, term)| variant.allows(Alternatives::rule_behind(term)));
        let selection = descend(&choices.collect_vec(), |selection| {
            partitions.entry(selection.clone()).or_insert_with(|| fused(&with(selection))).price
        });
        forms.extend(partitions.iter().map(|(candidate, partition)| Form {
            function: if index < module.functions.len() { format!("@f{index}") } else { "@main".into() },
            rewrites: alternatives.describe(candidate),
            ns: partition.ns,
            is_chosen: *candidate == selection,
        }));
        if !selection.is_empty() {
            fired.extend(selection.values().map(Alternatives::rule_behind));
            best = with(&selection);
        }
    }
    (best, forms)
}

/// Starting from the original, takes the best move from each choice in turn. A move is that choice, alone
/// or with a neighbour, since some pay only together.
fn descend(choices: &[(Id, &Term)], mut price: impl FnMut(&Selection) -> f64) -> Selection {
    let mut best = Selection::new();
    if choices.is_empty() {
        return best;
    }
    let mut best_ns = price(&best);
    for (index, first) in choices.iter().enumerate() {
        let start = best.clone();
        for second in choices[index..].iter().take(NEIGHBOURS + 1) {
            let mut candidate = start.clone();
            candidate.extend([first, second].map(|&(class, term)| (class, term.clone())));
            let ns = price(&candidate);
            if ns + LEAST_GAIN_NS < best_ns {
                (best, best_ns) = (candidate, ns);
            }
        }
    }
    best
}

/// Skips all but two of each run of calls to one layer. Two show every boundary that the others have.
fn shortened(module: &Module) -> Module {
    let main = module.main.rebuild(|main, _, node| {
        let previous_layer = |operands: &[_]| {
            let is_same_layer = |&operand: &_| main[operand].op == node.op;
            operands.iter().copied().find(is_same_layer)
        };
        let is_simple_call =
            matches!(node.op, Op::Call(callee) if module.functions[callee].results.len() == 1);
        match previous_layer(&node.operands) {
            Some(previous) if is_simple_call && previous_layer(&main[previous].operands).is_some() => {
                previous
            }
            _ => main.keep(node),
        }
    });
    Module { bucket: module.bucket, functions: module.functions.clone(), main: main.without_dead_code() }
}
