//! Where grammars are compiled. A small grammar can recurse deeply or take minutes, and must harm nobody else.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ingot_runtime::request::GRAMMAR_STACK_BYTES;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Work cannot be interrupted, so this is also how many cores runaway grammars can take.
const THREADS: usize = 2;

pub struct Workshop(ThreadPool);

impl Workshop {
    pub fn new() -> Result<Self> {
        Ok(Self(ThreadPoolBuilder::new().num_threads(THREADS).stack_size(GRAMMAR_STACK_BYTES).build()?))
    }

    /// Gives up on the work after `patience`, and never starts it later than that.
    pub fn run<T: Send + 'static>(
        &self,
        patience: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::channel();
        let deadline = Instant::now() + patience;
        self.0.spawn(move || {
            if Instant::now() < deadline {
                let result = panic::catch_unwind(AssertUnwindSafe(work));
                sender.send(result.unwrap_or_else(|_| Err(anyhow!("the grammar's compiler panicked")))).ok();
            }
        });
        outcome
            .recv_timeout(patience)
            .ok()
            .with_context(|| format!("it did not compile within {patience:?}"))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_hangs_or_panics_fails_alone() {
        let (workshop, (_never, gate)) = (Workshop::new().unwrap(), mpsc::channel::<()>());
        let hung = workshop.run(Duration::from_millis(10), move || Ok(gate.recv()?));
        assert!(hung.unwrap_err().to_string().contains("did not compile"));

        let long = Duration::from_secs(600);
        assert!(workshop.run::<()>(long, || panic!()).unwrap_err().to_string().contains("panicked"));
        assert_eq!(workshop.run(long, || Ok(1)).unwrap(), 1);
    }
}
