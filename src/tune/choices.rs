//! What can be tuned, and how the compiler takes up a choice. One that this build does not offer is ignored.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use ingot_codegen::{Generated, Matmul, Tiling, generate_with};
use ingot_ir::{Bucket, Plan, Target};
use ingot_passes::Variant;
use ingot_runtime::artifact::digest;

use crate::names;

/// The name of a candidate, by the key of its subject.
pub type Choices = BTreeMap<String, String>;

/// Identifies a matmul by its shape, and by everything that is fused with it.
pub fn matmul_key(matmul: &Matmul) -> String {
    format!("{}x{}x{}-{:.8}", matmul.rows, matmul.cols, matmul.depth, digest(&matmul.kernel.to_string()))
}

pub fn fusion_key(bucket: Bucket) -> String {
    format!("fusion of {}", names::bucket(bucket))
}

pub fn attention_key(bucket: Bucket) -> String {
    format!("attention of {}", names::bucket(bucket))
}

pub fn variant(choices: &Choices, bucket: Bucket) -> Variant {
    chosen(choices, &fusion_key(bucket), &Variant::ALL)
}

pub fn tiling(choices: &Choices, matmul: &Matmul, tilings: &[Tiling]) -> Tiling {
    chosen(choices, &matmul_key(matmul), tilings)
}

pub fn generate(choices: &Choices, plan: &Plan, target: &Target) -> Result<Generated> {
    generate_with(plan, target, &|matmul, tilings| tiling(choices, matmul, tilings), &|bucket, kernels| {
        chosen(choices, &attention_key(bucket), kernels)
    })
}

/// The usual candidate comes first.
fn chosen<T: Copy + Display>(choices: &Choices, key: &str, candidates: &[T]) -> T {
    let named = |name: &String| candidates.iter().find(|candidate| candidate.to_string() == *name);
    *choices.get(key).and_then(named).unwrap_or(&candidates[0])
}
