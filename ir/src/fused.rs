//! What may share a kernel with an anchor. The fuser applies these rules, and code generation relies on them.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{Function, Op, Rows, Type, Value};

/// The most columns of a matmul's product that an epilogue may need side by side.
pub const MAX_TILE_SPAN: usize = 128;

/// The one size of group that attention's epilogue can reduce. It has only its own columns, so neighbouring lanes
/// must hold a whole group between them, at any vector width.
pub const ATTENTION_GROUP: usize = 16;

/// A GPU matmul has a prologue only if all its input, of this many rows and bytes at most, is staged at once.
pub const MAX_PROLOGUE_ROWS: usize = 8;
pub const MAX_PROLOGUE_BYTES: usize = 32 * 1024;
/// Nor can its tiles be wider than this.
pub const MAX_PROLOGUE_SPAN: usize = 64;

/// The columns of a matmul's product that a value in its epilogue is computed from.
///
/// Column `c` of `width` reads column `tap + c` for each tap, and perhaps their neighbours and partners. A
/// value that is narrower than `width` has one column for each group that was reduced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Ascending. A gated activation has two.
    pub taps: Vec<usize>,
    pub width: usize,
    /// The widest group of columns that is reduced on the way: a power of two.
    pub group: usize,
    pub pairing: Option<Pairing>,
    /// For `experts`, the columns of all slots of one stack. A tile holds just one slot of each of its rows, so a
    /// value must be made of whole stacks, and can read no neighbours.
    pub stack: Option<usize>,
}

/// In each head, column `j` needs column `j + half`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pairing {
    pub head: usize,
    pub half: usize,
}

/// Some of a matmul's columns, and the results that are computed from them.
#[derive(Clone, Debug)]
pub struct Section {
    pub footprint: Footprint,
    pub results: Vec<Value>,
}

/// The shape of an `experts`.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    /// How many each token chooses.
    pub slots: usize,
    /// The rows that an expert has in each stack of the weight.
    pub width: usize,
    pub routes: Value,
}

/// The matrices that a matmul's weight or input is stored as.
#[derive(Clone, Copy, Debug)]
pub struct Storage<'a> {
    /// The operand itself, unless it is dequantised.
    pub codes: Value,
    /// Nothing, or the scales and perhaps the zeros.
    pub factors: &'a [Value],
    /// How many columns share their factors: a whole row, if there are none.
    pub group: usize,
    /// How many rows do.
    pub height: usize,
}

impl Storage<'_> {
    pub fn parts(self) -> impl Iterator<Item = Value> {
        [self.codes].into_iter().chain(self.factors.iter().copied())
    }
}

impl Routing {
    /// The expected share of the experts that these tokens choose, if each chooses at random.
    pub fn share_reached(&self, tokens: usize) -> f64 {
        1.0 - (1.0 - self.slots as f64 / self.experts as f64).powf(tokens as f64)
    }
}

impl Footprint {
    /// The footprint of `value`, given those of the values already in the epilogue, or `None` if one tile
    /// of the product is not enough to compute it.
    pub fn of(function: &Function, value: Value, known: &BTreeMap<Value, Footprint>) -> Option<Footprint> {
        let node = &function[value];
        let inside = || node.operands.iter().filter(|operand| known.contains_key(operand));
        let read = || inside().map(|operand| known[operand].clone());
        let cols = || inside().map(|&operand| function[operand].ty.cols).max();
        let whole = |stack| Self { taps: vec![0], width: node.ty.cols, group: 1, pairing: None, stack };
        let footprint = match node.op {
            Op::Linear => whole(None),
            Op::Experts { width, .. } => whole(Some(function[node.operands[2]].ty.cols / 2 * width)),
            Op::Unary(_) | Op::Append { .. } => read().next()?,
            Op::Binary(_) if cols() == Some(node.ty.cols) => read().next()?.union(&read().next_back()?)?,
            Op::Slice { start, width } => {
                let whole = read().find(|whole| whole.group == 1 && whole.pairing.is_none())?;
                Self { taps: whole.taps.iter().map(|tap| tap + start).collect(), width, ..whole }
            }
            Op::Reduce { group, .. } if group.is_power_of_two() => {
                let wide = read().find(|wide| Some(wide.width) == cols())?;
                Self { group: wide.group.max(group), ..wide }
            }
            Op::Rope { head } if inside().eq(&node.operands[..1]) => {
                let wide = read().find(|wide| wide.width == node.ty.cols)?;
                let pairing = Some(Pairing { head, half: function[node.operands[1]].ty.cols });
                wide.union(&Self { pairing, ..wide.clone() })?
            }
            _ => return None,
        };
        footprint.fits_a_tile().then_some(footprint)
    }

    /// Whether a tile can hold a few columns from each half of a head instead of the whole head.
    pub fn splits_heads(&self) -> bool {
        self.group == 1 && self.pairing.is_some_and(|pairing| pairing.head == 2 * pairing.half)
    }

    /// The fewest columns of the product that a tile must hold.
    pub fn span(&self) -> usize {
        let paired = if self.splits_heads() { 2 } else { self.pairing.map_or(1, |pairing| pairing.head) };
        self.taps.len() * paired.max(self.group)
    }

    fn fits_a_tile(&self) -> bool {
        let taps_are_apart = self.taps.iter().tuple_windows().all(|(low, high)| low + self.width <= *high);
        let heads_tile =
            self.splits_heads() || self.pairing.is_none_or(|pairing| pairing.head.is_power_of_two());
        let keeps_slots = self.stack.is_none_or(|stack| {
            let extents = self.taps.iter().chain([&self.width]);
            self.group == 1
                && self.pairing.is_none()
                && extents.into_iter().all(|extent| extent.is_multiple_of(stack))
        });
        self.taps.len() <= 2 && taps_are_apart && keeps_slots && heads_tile && self.span() <= MAX_TILE_SPAN
    }

    fn union(&self, other: &Self) -> Option<Self> {
        let pairings = self.pairing.iter().chain(&other.pairing);
        (self.width == other.width && pairings.clone().all_equal()).then(|| Self {
            taps: self.taps.iter().merge(&other.taps).dedup().copied().collect(),
            width: self.width,
            group: self.group.max(other.group),
            pairing: pairings.copied().next(),
            stack: self.stack,
        })
    }
}

impl Section {
    /// Groups `results` so that those which read the same columns share their tiles.
    pub fn all(
        results: impl IntoIterator<Item = Value>,
        footprints: &BTreeMap<Value, Footprint>,
    ) -> Vec<Section> {
        let mut sections: Vec<Section> = Vec::new();
        for result in results {
            let footprint = &footprints[&result];
            let shared = sections
                .iter_mut()
                .filter(|section| section.footprint.taps == footprint.taps)
                .find_map(|section| {
                    Some((section.footprint.union(footprint).filter(Footprint::fits_a_tile)?, section))
                });
            match shared {
                Some((union, section)) => {
                    section.footprint = union;
                    section.results.push(result);
                }
                None => sections.push(Section { footprint: footprint.clone(), results: vec![result] }),
            }
        }
        sections
    }
}

impl Function {
    /// The op of a fused kernel that a hand-written main loop computes.
    pub fn anchor(&self) -> Option<Value> {
        self.values().find(|&value| self[value].op.is_anchor())
    }

    /// The anchor, if that is a matmul.
    pub fn matmul(&self) -> Option<Value> {
        self.anchor().filter(|&anchor| self[anchor].op.is_matmul())
    }

    /// The anchor, if that is attention.
    pub fn attention(&self) -> Option<Value> {
        self.anchor().filter(|&anchor| matches!(self[anchor].op, Op::Attention { .. }))
    }

    /// The rows that a fused kernel runs over.
    pub fn extent(&self) -> Rows {
        let is_per_output = self.results.iter().any(|&result| self[result].ty.rows == Rows::Outputs);
        if is_per_output { Rows::Outputs } else { Rows::Tokens }
    }

    /// The type in which memory holds a matmul's operand.
    pub fn stored_type(&self, operand: Value) -> Type {
        self[self.storage(operand).codes].ty
    }

    pub fn storage(&self, operand: Value) -> Storage<'_> {
        match (&self[operand].op, &self[operand].operands[..]) {
            (&Op::Dequantise { group, height }, &[codes, ref factors @ ..]) => {
                Storage { codes, factors, group, height }
            }
            _ => Storage { codes: operand, factors: &[], group: self[operand].ty.cols, height: 1 },
        }
    }

    /// `None` unless `matmul` is an `experts`.
    pub fn routing(&self, matmul: Value) -> Option<Routing> {
        let (&Op::Experts { count, width }, &[_, _, routes]) = (&self[matmul].op, &self[matmul].operands[..])
        else {
            return None;
        };
        Some(Routing { experts: count, slots: self[routes].ty.cols / 2, width, routes })
    }

    /// The footprint of the matmul at `anchor`, and of everything after it in a fused kernel.
    pub fn footprints(&self, anchor: Value) -> BTreeMap<Value, Footprint> {
        let mut footprints = BTreeMap::new();
        for value in self.values().skip(anchor.index()) {
            if let Some(footprint) = Footprint::of(self, value, &footprints) {
                footprints.insert(value, footprint);
            }
        }
        footprints
    }
}
