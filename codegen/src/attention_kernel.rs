//! The main loops that a bucket's attention could run, for those who measure them.

use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use ingot_ir::{Bucket, Function, Numerics, Target};

use crate::attention::Attention;

/// A decode bucket has a choice of decode kernels, and a mixed one of prefill kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    Decode { warps: usize },
    MmaPrefill,
    WgmmaPrefill,
}

/// Picks one of a bucket's attention kernels, of which the usual comes first.
pub type AttentionChooser<'a> = &'a dyn Fn(Bucket, &[AttentionKernel]) -> AttentionKernel;

/// What an [`AttentionChooser`] is offered for this kernel: nothing, unless its anchor is attention.
pub fn attention_kernels(
    kernel: &Function,
    bucket: Bucket,
    numerics: Numerics,
    target: &Target,
) -> Result<Vec<AttentionKernel>> {
    kernel.attention().map_or(Ok(Vec::new()), |anchor| {
        Ok(Attention::new(kernel, anchor, bucket, numerics, target)?.kernels())
    })
}

impl Display for AttentionKernel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Decode { warps } => write!(f, "decode warps={warps}"),
            Self::MmaPrefill => write!(f, "mma prefill"),
            Self::WgmmaPrefill => write!(f, "wgmma prefill"),
        }
    }
}
