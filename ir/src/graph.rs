//! Functions as dataflow graphs, and modules of them.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::ops::Index;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed, Walker};

use crate::{Bucket, Op, Type};

/// Names a node of one function, and the matrix that it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(NodeIndex);

impl Value {
    pub fn index(self) -> usize {
        self.0.index()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Value>,
    pub ty: Type,
}

/// A pure dataflow graph. Nodes are only ever appended, so their order is a valid order to run them in.
#[derive(Clone, Debug, Default)]
pub struct Function {
    /// Edges run from an operand to its user.
    graph: DiGraph<Node, ()>,
    pub results: Vec<Value>,
}

impl Function {
    /// Appends a node. [`Module::verify`] checks its type.
    pub fn push(&mut self, op: Op, operands: &[Value], ty: Type) -> Value {
        let value = self.graph.add_node(Node { op, operands: operands.to_vec(), ty });
        for operand in operands {
            self.graph.add_edge(operand.0, value, ());
        }
        Value(value)
    }

    pub fn node_count(&self) -> usize {
        self.graph.node_count()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        self.graph.node_indices().map(Value)
    }

    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> {
        self.values().map(|value| (value, &self[value]))
    }

    pub fn params(&self) -> impl Iterator<Item = Value> {
        self.values().filter(|&value| self[value].op == Op::Param)
    }

    /// The nodes that read `value`, once for each time that they do.
    pub fn users(&self, value: Value) -> impl Iterator<Item = Value> {
        self.graph.neighbors(value.0).map(Value)
    }

    /// Whether exactly one operand of one node reads `value`, and the caller does not.
    pub fn has_one_use(&self, value: Value) -> bool {
        self.users(value).count() == 1 && !self.results.contains(&value)
    }

    /// `roots` and everything that they are computed from.
    pub fn ancestors(&self, roots: &[Value]) -> BTreeSet<Value> {
        let reversed = Reversed(&self.graph);
        let mut search = Dfs::empty(reversed);
        search.stack.extend(roots.iter().map(|root| root.0));
        search.iter(reversed).map(Value).collect()
    }

    /// Builds a new function node by node. `rewrite` gets each old node with its operands already
    /// translated, and returns the new value that stands for it.
    pub fn rebuild(&self, mut rewrite: impl FnMut(&mut Function, Value, Node) -> Value) -> Function {
        let mut rebuilt = Function::default();
        let mut translated: Vec<Value> = Vec::with_capacity(self.node_count());
        for (value, node) in self.nodes() {
            let operands = node.operands.iter().map(|operand| translated[operand.index()]).collect();
            translated.push(rewrite(
                &mut rebuilt,
                value,
                Node { op: node.op.clone(), operands, ty: node.ty },
            ));
        }
        rebuilt.results = self.results.iter().map(|result| translated[result.index()]).collect();
        rebuilt
    }

    /// Appends a node as it is.
    pub fn keep(&mut self, node: Node) -> Value {
        self.push(node.op, &node.operands, node.ty)
    }

    /// Drops the nodes that no result needs. Parameters stay, because callers pass them.
    pub fn without_dead_code(&self) -> Function {
        let live = self.ancestors(&self.results);
        self.rebuild(|rebuilt, value, node| {
            // Nothing that is kept reads a dead node, so any stand-in will do for it.
            if live.contains(&value) || node.op == Op::Param { rebuilt.keep(node) } else { value }
        })
    }
}

impl Index<Value> for Function {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.graph[value.0]
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.results == other.results && self.graph.node_weights().eq(other.graph.node_weights())
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.graph.node_weights().for_each(|node| node.hash(state));
        self.results.hash(state);
    }
}

/// A main function and those that it calls: distinct layers before fusion, and distinct kernels after.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Module {
    /// Set once the module is specialised.
    pub bucket: Option<Bucket>,
    /// These make no calls themselves.
    pub functions: Vec<Function>,
    pub main: Function,
}

impl Module {
    /// Transforms every function, main included.
    pub fn map(&self, mut transform: impl FnMut(&Function) -> Function) -> Module {
        let functions = self.functions.iter().map(&mut transform).collect();
        Module { bucket: self.bucket, functions, main: transform(&self.main) }
    }
}

impl From<Function> for Module {
    fn from(main: Function) -> Self {
        Self { main, ..Self::default() }
    }
}
