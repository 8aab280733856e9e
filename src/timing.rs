//! Says where start-up time goes.

use std::time::Instant;

use anyhow::Result;

/// Logs how long a phase took, if it succeeds.
pub fn timed<T>(outcome: &str, phase: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    phase().inspect(|_| tracing::info!("{outcome} in {:.2} s", start.elapsed().as_secs_f64()))
}
