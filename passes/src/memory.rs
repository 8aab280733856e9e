//! Places the activations that pass between kernels in one arena.
//!
//! A kernel may start before its predecessor ends, but it writes nothing and reads no activation until that
//! predecessor has finished. Plain liveness is therefore enough.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use ingot_ir::plan::ARENA_ALIGNMENT;
use ingot_ir::{Bucket, Function, Op, Value};
use itertools::Itertools;

use crate::{Fired, Rule};

#[derive(Clone, Debug, Default)]
pub struct Arena {
    pub ranges: BTreeMap<Value, Range<usize>>,
}

impl Arena {
    pub fn bytes(&self) -> usize {
        self.ranges.values().map(|range| range.end).max().unwrap_or(0)
    }
}

/// Gives the largest values their places first, each at the lowest offset that is free for its lifetime.
pub fn run(main: &Function, bucket: Bucket, fired: &mut Fired) -> Arena {
    let size = |value: Value| bucket.bytes(main[value].ty).next_multiple_of(ARENA_ALIGNMENT);
    let stored = main.nodes().filter(|(_, node)| node.ty.is_activation() && !matches!(node.op, Op::Input(_)));

    let mut placed: Vec<(Value, RangeInclusive<usize>, Range<usize>)> = Vec::new();
    for value in stored.map(|(value, _)| value).sorted_by_key(|&value| Reverse(size(value))) {
        let life = lifetime(main, value);
        let rivals =
            placed.iter().filter(|(_, other, _)| other.start() <= life.end() && life.start() <= other.end());
        let taken = rivals.map(|(.., range)| range).sorted_by_key(|range| range.start);
        let start =
            taken.fold(
                0,
                |start, range| if range.start < start + size(value) { start.max(range.end) } else { start },
            );
        placed.push((value, life, start..start + size(value)));
    }
    let arena = Arena { ranges: placed.into_iter().map(|(value, _, range)| (value, range)).collect() };
    if arena.bytes() < arena.ranges.values().map(Range::len).sum() {
        fired.insert(Rule::ReuseMemory);
    }
    arena
}

/// From the call that writes the value to the last that reads it, in node indices.
fn lifetime(main: &Function, value: Value) -> RangeInclusive<usize> {
    let written = if matches!(main[value].op, Op::Result(_)) { main[value].operands[0] } else { value };
    let readers = main.users(value).filter(|&user| !matches!(main[user].op, Op::Result(_)));
    let last_read =
        if main.results.contains(&value) { usize::MAX } else { readers.max().unwrap_or(written).index() };
    written.index()..=last_read
}
