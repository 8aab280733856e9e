//! Ingot's CPU kernels, and the threads that run them.
//!
//! Each kernel is written once, and compiled for every instruction set that [`pulp`] can choose at run time.
//! All arithmetic is in f32, and no row's result depends on the other rows of its batch.

pub mod attention;
mod buffer;
pub mod convert;
pub mod linear;
pub mod logits;
mod math;
pub mod row;
mod threads;

pub use buffer::Buffer;
pub use threads::{Scratch, Threads};

/// Runs plain loops compiled for the widest vectors that this processor has.
macro_rules! vectorised {
    ($body:expr) => {
        $crate::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
use vectorised;

/// The bound makes the closure `FnOnce`. Any other kind is called through a shim that is not inlined, and
/// so loses the wider vectors.
#[inline(always)]
fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}
