//! Says what a kernel is in a user's terms: its ops, and the checkpoint's names for what it reads.

use ingot_ir::plan::{Call, Place, Source};
use ingot_ir::{Bucket, Function, Plan};
use itertools::Itertools;

/// As `--bucket` takes it, such as `decode:8`.
pub fn bucket(bucket: Bucket) -> String {
    format!("{}:{}", bucket.phase, bucket.tokens)
}

/// The kinds of a kernel's ops, in order.
pub fn ops(kernel: &Function) -> Vec<String> {
    let computed = kernel.nodes().filter(|(_, node)| !node.operands.is_empty());
    computed.filter_map(|(_, node)| node.op.to_string().split(' ').next().map(String::from)).collect()
}

/// The checkpoint's modules whose tensors a call reads, such as `model.layers.0.mlp.down_proj`.
pub fn modules<'a>(plan: &'a Plan, call: &Call) -> Vec<&'a str> {
    let parts = call.arguments.iter().flat_map(|place| match *place {
        Place::Weight(index) if let Source::Stack(parts) = &plan.weights[index].source => &parts[..],
        _ => &[],
    });
    let module = |name: &'a str| {
        let tensor = name.strip_suffix(".T").unwrap_or(name);
        tensor.rsplit_once('.').map_or(tensor, |(module, _)| module)
    };
    parts.map(|part| module(&part.name)).unique().collect()
}

/// One name for a run of layers, given its first and last: `model.layers.1–30.mlp`.
pub fn spanning(first: &str, last: &str) -> String {
    let part = |(a, b): (&str, &str)| if a == b { a.to_owned() } else { format!("{a}–{b}") };
    first.split('.').zip(last.split('.')).map(part).join(".")
}

/// Writes what neighbours share only once: `mlp.{gate_proj,up_proj}`.
pub fn abbreviated(names: &[impl AsRef<str>]) -> Vec<String> {
    let split =
        names.iter().map(|name| name.as_ref().split_at(name.as_ref().rfind('.').map_or(0, |dot| dot + 1)));
    let siblings = |names: &[(&str, &str)]| match names {
        [(parent, only)] => format!("{parent}{only}"),
        _ => format!("{}{{{}}}", names[0].0, names.iter().map(|(_, child)| child).join(",")),
    };
    split.collect_vec().chunk_by(|a, b| a.0 == b.0).map(siblings).collect()
}
