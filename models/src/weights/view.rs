//! Ways to read a checkpoint's tensor other than as it is stored.

/// A weight's name carries its view, in NumPy's notation, so graphs and recipes need no other notion of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Whole,
    Transposed,
    /// Leaves out the rows before this one.
    FromRow(u16),
}

impl View {
    /// The name of the weight that is this view of `tensor`.
    pub fn of(self, tensor: &str) -> String {
        match self {
            Self::Whole => tensor.to_owned(),
            Self::Transposed => format!("{tensor}.T"),
            Self::FromRow(first) => format!("{tensor}[{first}:]"),
        }
    }

    /// The tensor and the view that a weight's name stands for.
    pub(super) fn parse(weight: &str) -> (&str, Self) {
        let from_row = || {
            let (tensor, first) = weight.strip_suffix(":]")?.rsplit_once('[')?;
            Some((tensor, Self::FromRow(first.parse().ok()?)))
        };
        let transposed = weight.strip_suffix(".T").map(|tensor| (tensor, Self::Transposed));
        transposed.or_else(from_row).unwrap_or((weight, Self::Whole))
    }
}
