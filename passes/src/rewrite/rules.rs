//! The e-graph's language, and the alternatives that it offers.
//!
//! These are equal in real arithmetic but round differently, so each says where it is safe.

use egg::{Analysis, DidMerge, Id, Rewrite, Subst, Var, define_language, rewrite};
use ingot_ir::{DType, Type};

define_language! {
    /// Only the ops that rules look inside have terms of their own.
    pub enum Term {
        // Each takes its result's element type first.
        "mul" = Mul([Id; 3]),
        "linear" = Linear([Id; 3]),
        // Both give f32. The first takes the size of its groups.
        "mean" = Mean([Id; 2]),
        "row-mean" = RowMean(Id),
        Group(usize),
        Element(DType),
        // Any other node, by its index in the function.
        Opaque(usize, Vec<Id>),
    }
}

pub type EGraph = egg::EGraph<Term, Types>;

pub fn all() -> Vec<Rewrite<Term, Types>> {
    vec![
        // The unscaled row could overflow f16, but bf16 has the range of f32.
        rewrite!("defer-row-scale";
            "(linear ?out (mul ?in (mul ?scaled ?x ?scale) ?gain) ?weight)"
            => "(mul ?out (linear ?out (mul ?in ?x ?gain) ?weight) ?scale)"
            if holds("?scale", |scale| scale.cols == 1)
            if holds("?x", |x| x.is_activation() && x.cols > 1)
            if holds("?in", |element| element.dtype != DType::F16)),
        rewrite!("split-mean-16"; "(row-mean ?x)" => "(row-mean (mean 16 ?x))" if splits("?x", 16)),
        rewrite!("split-mean-64"; "(row-mean ?x)" => "(row-mean (mean 64 ?x))" if splits("?x", 64)),
    ]
}

fn variable(name: &str) -> Var {
    name.parse().expect("variables start with `?`")
}

fn holds(name: &str, test: impl Fn(Type) -> bool) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    let variable = variable(name);
    move |egraph, _, subst| test(egraph[subst[variable]].data)
}

/// Means are not split again, which keeps the e-graph finite.
fn splits(name: &str, group: usize) -> impl Fn(&mut EGraph, Id, &Subst) -> bool + use<> {
    let variable = variable(name);
    move |egraph, _, subst| {
        let class = &egraph[subst[variable]];
        let is_split = class.iter().any(|term| matches!(term, Term::Mean(_)));
        !is_split && class.data.cols > group && class.data.cols.is_multiple_of(group)
    }
}

/// Gives each class its type. An element type or a group size is the matching field of a scalar's type.
#[derive(Clone, Default)]
pub struct Types {
    /// By index in the function.
    pub opaque: Vec<Type>,
}

impl Analysis<Term> for Types {
    type Data = Type;

    fn make(egraph: &mut EGraph, term: &Term, _: Id) -> Type {
        let ty = |id: Id| egraph[id].data;
        match *term {
            Term::Mul([element, a, b]) => {
                let rows = if ty(a).is_activation() { ty(a).rows } else { ty(b).rows };
                Type::new(ty(element).dtype, rows, ty(a).cols.max(ty(b).cols))
            }
            Term::Linear([element, x, weight]) => {
                Type::new(ty(element).dtype, ty(x).rows, ty(weight).fixed_rows().unwrap_or_default())
            }
            Term::Mean([group, x]) => Type::new(DType::F32, ty(x).rows, ty(x).cols / ty(group).cols),
            Term::RowMean(x) => Type::new(DType::F32, ty(x).rows, 1),
            Term::Group(cols) => Type { cols, ..Type::SCALAR },
            Term::Element(dtype) => Type { dtype, ..Type::SCALAR },
            Term::Opaque(index, _) => egraph.analysis.opaque[index],
        }
    }

    fn merge(&mut self, kept: &mut Type, other: Type) -> DidMerge {
        assert_eq!(*kept, other, "a rule changed a type");
        DidMerge(false, false)
    }
}
