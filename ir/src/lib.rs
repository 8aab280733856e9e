//! Ingot's intermediate representation.
//!
//! Every value is a matrix. An activation has one row per token of a step, whatever sequence the token
//! belongs to, so one graph serves prefill, decode and any mixture of them. Every op computes in f32 and
//! rounds once, to its own result type.

pub mod bucket;
pub mod e2m1;
pub mod e4m3;
pub mod fused;
pub mod graph;
pub mod interpret;
pub mod launch;
pub mod op;
pub mod outline;
pub mod parallel;
pub mod plan;
pub mod target;
pub mod text;
pub mod trace;
pub mod types;
mod verify;

pub use bucket::{Bucket, Phase};
pub use graph::{Function, Module, Node, Value};
pub use op::{Binary, Input, Op, Reduce, Scalar, Unary};
pub use plan::{Numerics, Plan};
pub use target::Target;
pub use trace::{Tensor, Tracer};
pub use types::{DType, Rows, Type};
