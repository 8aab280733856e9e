//! Times the steps that the estimates are for.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use ingot_ir::Bucket;
use ingot_runtime::bench;

use crate::ModelOptions;
use crate::estimate::TYPICAL_CONTEXT;
use crate::load::Prepared;

const BUDGET: Duration = Duration::from_millis(100);

pub struct Measured {
    pub step: Duration,
    /// Empty on the CPU.
    pub calls: Vec<Duration>,
}

/// Leaves out, with a warning, a bucket whose full step does not fit the KV cache.
pub fn buckets(options: &ModelOptions, buckets: &[Bucket]) -> Result<BTreeMap<Bucket, Measured>> {
    let Prepared { device, artifact, weights, pool, .. } = Prepared::new(options)?;
    let mut executor = device.start(artifact.plan.clone(), artifact.code.clone(), &weights, pool)?;
    let mut measured = BTreeMap::new();
    for &bucket in buckets {
        let capacity = executor.capacity();
        match bench::step(capacity, bucket.phase, bucket.tokens, TYPICAL_CONTEXT.min(capacity.context)) {
            Ok(step) => {
                let step = bench::time(executor.as_mut(), &step, BUDGET)?;
                let calls = artifact.code.as_ref().map(|code| executor.call_times(&artifact.plan, code));
                measured.insert(bucket, Measured { step, calls: calls.transpose()?.unwrap_or_default() });
            }
            Err(error) => tracing::warn!("not measured: {error}"),
        }
    }
    Ok(measured)
}
