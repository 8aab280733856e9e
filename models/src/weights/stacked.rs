//! One weight made of the same tensor of many numbered modules, such as `experts.{128}.up_proj.weight`.

use std::ops::Range;

use ingot_ir::plan::Part;

use super::stored::Stored;
use crate::config::MAX_COUNT;

/// What stands in a name for the numbers below `count`.
pub fn children(count: usize) -> String {
    format!("{{{count}}}")
}

/// How many names this one stands for, and each by its number. Any other name stands for itself.
pub fn names(name: &str) -> (usize, impl Fn(usize) -> String) {
    let parse = || {
        let (before, rest) = name.split_once('{')?;
        let (count, after) = rest.split_once('}')?;
        Some((before, count.parse::<u16>().ok().filter(|&count| count > 0)?, after))
    };
    let pattern = parse();
    let numbered = move |index| {
        pattern.map_or_else(|| name.to_owned(), |(before, _, after)| format!("{before}{index}{after}"))
    };
    (pattern.map_or(1, |(_, count, _)| count.into()), numbered)
}

/// The tensors of a checkpoint that hold these rows of a part, each after the part's row at which it starts.
pub fn parts(part: &Part, rows: Range<usize>) -> impl Iterator<Item = (usize, Part)> {
    let (count, name) = names(&part.name);
    let height = (part.rows / count).max(1);
    let reached = rows.start / height..rows.end.div_ceil(height).min(count);
    reached.map(move |index| (index * height, Part { name: name(index), rows: height, shard: None }))
}

/// Splits a tensor that holds all of a layer's experts, as transformers 5 can save them, into each one's
/// projections. Any other tensor stays as it is.
pub fn separated(tensor: Stored) -> Vec<Stored> {
    let (layer, kind) = tensor.name.rsplit_once(".experts.").unwrap_or_default();
    let projections: &[&str] = match kind {
        "gate_up_proj" => &["gate_proj", "up_proj"],
        "down_proj" => &["down_proj"],
        _ => return vec![tensor],
    };
    let (&[experts @ 1..=MAX_COUNT, rows, cols], None) = (&tensor.shape[..], &tensor.strides) else {
        return vec![tensor];
    };
    let (count, shape) = (experts * projections.len(), vec![rows / projections.len(), cols]);
    let piece = |index: usize| {
        let (expert, projection, bytes) =
            (index / projections.len(), projections[index % projections.len()], tensor.span.len() / count);
        let start = tensor.span.start + index * bytes;
        let name = format!("{layer}.experts.{expert}.{projection}.weight");
        Stored { name, shape: shape.clone(), span: start..start + bytes, ..tensor.clone() }
    };
    if rows.is_multiple_of(projections.len()) { (0..count).map(piece).collect() } else { vec![tensor] }
}
