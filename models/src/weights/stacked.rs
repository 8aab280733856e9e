//! One weight made of the same tensor of many numbered modules, such as `experts.{128}.up_proj.weight`.

use ingot_ir::plan::Part;

use super::stored::Stored;
use crate::config::MAX_COUNT;

/// What stands in a name for the numbers below `count`.
pub fn children(count: usize) -> String {
    format!("{{{count}}}")
}

/// The names that this one stands for. Any other name stands for itself.
pub fn names(name: &str) -> Vec<String> {
    let expand = || {
        let (before, rest) = name.split_once('{')?;
        let (count, after) = rest.split_once('}')?;
        let count: u16 = count.parse().ok().filter(|&count| count > 0)?;
        Some((0..count).map(|index| format!("{before}{index}{after}")).collect())
    };
    expand().unwrap_or_else(|| vec![name.to_owned()])
}

/// The tensors of a checkpoint that make up a part.
pub fn parts(part: &Part) -> impl Iterator<Item = Part> + use<> {
    let names = names(&part.name);
    let rows = part.rows / names.len();
    names.into_iter().map(move |name| Part { name, rows })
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
