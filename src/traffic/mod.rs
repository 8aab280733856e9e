//! The sizes of the steps that a server ran, and the buckets that suit them.

mod counts;
mod fit;
mod partition;
mod prometheus;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ingot_ir::Phase;

pub use fit::{Fit, Forecast};

/// How many steps there were of each phase and number of tokens. A histogram gives fractions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic(BTreeMap<(Phase, usize), f64>);

impl Traffic {
    /// Reads Ingot's `/traffic`, or a `/metrics` page from Ingot or vLLM.
    pub fn read(path: &Path) -> Result<Self> {
        // PowerShell saves a download as UTF-16.
        let read = || Self::parse(&encoding_rs::UTF_8.decode(&fs::read(path)?).0);
        read().with_context(|| format!("cannot use the traffic in {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        let traffic = if prometheus::is_page(text) { prometheus::parse(text) } else { counts::parse(text) }?;
        ensure!(!traffic.0.is_empty(), "it counts no steps; save it after the server has had requests");
        Ok(traffic)
    }

    fn add(&mut self, phase: Phase, tokens: usize, steps: f64) {
        if steps > 0.0 {
            *self.0.entry((phase, tokens)).or_default() += steps;
        }
    }

    fn steps(&self) -> f64 {
        self.0.values().sum()
    }
}
