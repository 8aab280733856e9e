//! Splits a fused group's row ops into the programs that run before and after its anchor.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use ingot_ir::{Function, Op, Value};
use itertools::Itertools;

use super::Program;
use super::build::Builder;
use crate::cpu::staging::Layout;

pub struct Fusion<'a> {
    pub function: &'a Function,
    /// The anchor, and all that is computed from it.
    anchored: BTreeSet<Value>,
}

impl<'a> Fusion<'a> {
    pub fn new(function: &'a Function) -> Result<Self> {
        let anchors = function.nodes().filter(|(_, node)| node.op.is_anchor()).count();
        ensure!(anchors <= 1, "a kernel has more than one anchor");
        let mut anchored = BTreeSet::new();
        for (value, node) in function.nodes() {
            if node.op.is_anchor() || node.operands.iter().any(|operand| anchored.contains(operand)) {
                anchored.insert(value);
            }
        }
        Ok(Self { function, anchored })
    }

    /// Stores all that does not follow from the anchor.
    pub fn unanchored(&self) -> Result<Program> {
        Builder::whole_rows(self.function)
            .storing(self.stored().filter(|value| !self.anchored.contains(value)))
    }

    /// One for each set of results that read the same columns of the anchor's. What they want staged is added
    /// to the layout.
    pub fn epilogues(&self, staged: &mut Layout) -> Result<Vec<Program>> {
        let mut build =
            |stored: Vec<Value>| Builder::epilogue(self.function, &self.anchored, staged).storing(stored);
        let mut by_taps: BTreeMap<_, Vec<Value>> = BTreeMap::new();
        for value in self.stored().filter(|value| self.anchored.contains(value)) {
            by_taps
                .entry(build(vec![value])?.taps.into_iter().sorted().collect_vec())
                .or_default()
                .push(value);
        }
        by_taps.into_values().map(build).collect()
    }

    /// Fills the layout's slots.
    pub fn staging(&self, staged: &Layout) -> Result<Program> {
        Builder::whole_rows(self.function).staging(staged)
    }

    fn stored(&self) -> impl Iterator<Item = Value> {
        let function = self.function;
        function.values().filter(|value| {
            matches!(function[*value].op, Op::Append { .. }) || function.results.contains(value)
        })
    }
}
