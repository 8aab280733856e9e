//! Ways to read a checkpoint's tensor other than as it is stored.

use strum::{Display, EnumString};

/// A weight's name carries its view, so graphs and recipes need no other notion of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Whole,
    Transposed,
    /// Leaves out the rows before this one.
    FromRow(u16),
    /// Each stored row stands for this many.
    Repeated(u16),
    /// A vector of any shape as a row or a column, or a single number throughout one.
    Flat,
    /// A KV cache's scale, under any of its names. It is 1 if the checkpoint has none.
    CacheScale,
    /// Each row of a float matrix, over the scale at which it fills FP8's range.
    Fp8Codes,
    /// Those scales, as a row or a column.
    Fp8Scales,
    /// 4-bit codes, eight to a word.
    Packed(Packing),
    /// Of a tensor that gives each column's group: the columns, sorted by group.
    GroupOrder,
    /// [`Self::Packed`], with its columns in the [`Self::GroupOrder`] of its module.
    Sorted(Packing),
}

/// Which eight elements of a matrix share a word. All but the first two store the matrix transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Packing {
    AlongRows,
    AcrossRows,
    /// Across rows, with the even ones first.
    Awq,
    /// Along rows.
    GptqCodes,
    /// Across rows.
    GptqZeros,
    GptqZerosLessOne,
}

const NAMED: [(View, &str); 5] = [
    (View::GroupOrder, "group-order"),
    (View::Flat, "flat"),
    (View::CacheScale, "cache-scale"),
    (View::Fp8Codes, "fp8-codes"),
    (View::Fp8Scales, "fp8-scales"),
];

impl View {
    /// The name of the weight that is this view of `tensor`.
    pub fn of(self, tensor: &str) -> String {
        match self {
            Self::Whole => tensor.to_owned(),
            Self::Transposed => format!("{tensor}.T"),
            Self::FromRow(first) => format!("{tensor}[{first}:]"),
            Self::Repeated(times) => format!("{tensor}/{times}"),
            Self::Packed(packing) => format!("{tensor}/{packing}"),
            Self::Sorted(packing) => format!("{tensor}/sorted-{packing}"),
            _ => format!(
                "{tensor}/{}",
                NAMED.iter().find(|(view, _)| *view == self).map_or("", |(_, name)| name)
            ),
        }
    }

    /// The tensor and the view that a weight's name stands for.
    pub(super) fn parse(weight: &str) -> (&str, Self) {
        let from_row = || {
            let (tensor, first) = weight.strip_suffix(":]")?.rsplit_once('[')?;
            Some((tensor, Self::FromRow(first.parse().ok()?)))
        };
        let suffixed = || {
            let (tensor, suffix) = weight.rsplit_once('/')?;
            let named = NAMED.iter().find(|(_, name)| *name == suffix).map(|&(view, _)| view);
            let repeated = suffix.parse().ok().filter(|&times| times > 0).map(Self::Repeated);
            let packed = match suffix.strip_prefix("sorted-") {
                Some(packing) => packing.parse().map(Self::Sorted),
                None => suffix.parse().map(Self::Packed),
            };
            Some((tensor, named.or(repeated).or(packed.ok())?))
        };
        let transposed = weight.strip_suffix(".T").map(|tensor| (tensor, Self::Transposed));
        transposed.or_else(from_row).or_else(suffixed).unwrap_or((weight, Self::Whole))
    }
}
