//! Where in a row a value is needed, as an expression of the row function's own column.

use std::fmt::{self, Display, Formatter};

use ingot_ir::fused::Pairing;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Column {
    /// The row function's `col`, and the vector of columns that starts there.
    Own,
    /// The only column of a value that has one.
    Only,
    /// Into the operand of a slice.
    Shifted(Box<Column>, usize),
    /// Into a weight that repeats with this period.
    Repeated(Box<Column>, usize),
    /// The other half of a rotary pair.
    Partner(Box<Column>, Pairing),
    /// Into a value that has one column for each group of this size.
    Group(Box<Column>, usize),
    /// Into the operand of a reduction, at the loop index of this depth.
    Member { group: Box<Column>, size: usize, depth: usize },
}

impl Column {
    pub fn shifted(&self, by: usize) -> Self {
        match self.unshifted() {
            (base, shift) if shift + by > 0 => Self::Shifted(base.clone().into(), shift + by),
            _ => self.clone(),
        }
    }

    /// This column as another plus a constant.
    pub fn unshifted(&self) -> (&Self, usize) {
        match self {
            Self::Shifted(base, shift) => (base, *shift),
            _ => (self, 0),
        }
    }

    pub fn group(&self, size: usize) -> Self {
        match self {
            // Partners share a head, and so any statistic of it.
            Self::Partner(own, pairing) if size.is_multiple_of(pairing.head) => own.group(size),
            _ => Self::Group(self.clone().into(), size),
        }
    }

    /// Whether a whole vector of columns is needed here, rather than one.
    pub fn is_vector(&self) -> bool {
        match self {
            Self::Own => true,
            Self::Shifted(base, _) | Self::Repeated(base, _) | Self::Partner(base, _) => base.is_vector(),
            Self::Only | Self::Group(..) | Self::Member { .. } => false,
        }
    }

    /// Whether neighbouring lanes, in aligned runs, hold whole groups of this size.
    pub fn lines_up_with(&self, size: usize) -> bool {
        let (base, shift) = self.unshifted();
        *base == Self::Own && shift.is_multiple_of(size)
    }
}

impl Display for Column {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Own => write!(f, "col"),
            Self::Only => write!(f, "0"),
            Self::Shifted(base, shift) => write!(f, "({base} + {shift})"),
            Self::Repeated(base, period) => write!(f, "{base} % {period}"),
            Self::Partner(own, Pairing { head, half }) => write!(f, "partner<{head}, {half}>({own})"),
            Self::Group(member, size) => write!(f, "{member} / {size}"),
            Self::Member { group, size, depth } => write!(f, "({group} * {size} + i{depth})"),
        }
    }
}
