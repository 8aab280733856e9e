//! What stands in for the two passes that a plan cannot do without, when they are switched off.

use std::collections::BTreeSet;

use ingot_ir::plan::ARENA_ALIGNMENT;
use ingot_ir::{Bucket, Function, Module, Op};

use crate::memory::Arena;

/// Gives each op a kernel of its own.
pub fn unfused(module: &Module) -> Module {
    let flat = module.inlined().without_dead_code();
    let per_step = flat.nodes().filter(|&(value, node)| {
        !node.op.is_external() && node.ty.fixed_rows().is_none() && !flat.is_rematerialised(value)
    });
    let kernels: Vec<_> = per_step.map(|(value, _)| BTreeSet::from([value])).collect();
    Module { bucket: module.bucket, ..Module::outlined(&flat, &kernels) }
}

/// Gives each activation bytes of its own.
pub fn unshared(main: &Function, bucket: Bucket) -> Arena {
    let stored = main.nodes().filter(|(_, node)| node.ty.is_activation() && !matches!(node.op, Op::Input(_)));
    let mut arena = Arena::default();
    let mut end = 0;
    for (value, node) in stored {
        let start = end;
        end += bucket.bytes(node.ty).next_multiple_of(ARENA_ALIGNMENT);
        arena.ranges.insert(value, start..end);
    }
    arena
}
