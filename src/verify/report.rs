//! What checking a model found, and how a fault reads.

use std::fmt::{self, Display, Formatter};

use ingot_ir::{Bucket, Module};

use super::Deviation;
use crate::names;

#[derive(Debug, Default)]
pub struct Report {
    /// Those that passed.
    pub buckets: Vec<Passed>,
    /// Checking stops at the first.
    pub fault: Option<Fault>,
}

#[derive(Debug)]
pub struct Passed {
    pub bucket: Bucket,
    /// How many calls were checked. A kernel that another bucket shares is checked only there.
    pub calls: usize,
    /// The one nearest to its bound.
    pub kernels: Option<Deviation>,
    pub logits: Option<Deviation>,
}

#[derive(Debug)]
pub struct Fault {
    pub bucket: Bucket,
    pub deviation: Deviation,
    pub culprit: Culprit,
}

#[derive(Debug)]
pub enum Culprit {
    Kernel(Box<WrongKernel>),
    Sampler,
    /// Each kernel agrees, but the logits do not.
    Plan,
}

#[derive(Debug)]
pub struct WrongKernel {
    /// Its place among the bucket's calls.
    pub call: usize,
    /// Its ops, and the weights that it reads.
    pub name: String,
    /// The value that differs, as the kernel's text names it.
    pub value: String,
    /// If not, an earlier call that was not checked is to blame.
    pub has_finite_operands: bool,
    /// The kernel between random operands, which [`super::Subject::from_module`] takes.
    pub reproducer: Module,
}

impl Passed {
    pub(super) fn new(bucket: Bucket, kernels: Vec<Deviation>) -> Self {
        Self {
            bucket,
            calls: kernels.len(),
            kernels: kernels.into_iter().max_by(Deviation::severity),
            logits: None,
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (bucket, deviation) = (names::bucket(self.bucket), self.deviation);
        match &self.culprit {
            Culprit::Kernel(kernel) => {
                let WrongKernel { call, name, value, has_finite_operands, .. } = &**kernel;
                write!(f, "call {call} of {bucket}, {name}, ")?;
                match (has_finite_operands, deviation.error.is_finite()) {
                    (false, _) => {
                        write!(f, "is given a NaN or an infinity; --every-call finds where that comes from")
                    }
                    (true, false) => write!(f, "makes a NaN or an infinity in {value}"),
                    (true, true) => write!(f, "differs from the interpreter in {value} by {deviation}"),
                }
            }
            Culprit::Sampler if deviation.error.is_finite() => {
                write!(f, "the sampler of {bucket} differs from the CPU's, in a logprob by {deviation}")
            }
            Culprit::Sampler => write!(f, "the sampler of {bucket} differs from the CPU's, in a token"),
            Culprit::Plan => write!(
                f,
                "the logits of {bucket} differ from the interpreter's by {deviation}, although each kernel agrees; \
                 switch the passes off in turn with --without, or try --no-dependent-launch or --every-call"
            ),
        }
    }
}
