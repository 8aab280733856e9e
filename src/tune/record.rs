//! What tuning has measured, as it is stored and exported. Fields may be added, with defaults.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ingot_models::read_json;
use ingot_runtime::artifact::write_whole;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::trials::Trial;

const VERSION: u64 = 1;

/// The share of a step that a tiling must save, so that noise alone does not choose it.
const LEAST_GAIN: f64 = 0.005;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    version: u64,
    pub card: String,
    pub target: String,
    /// The digest of the traced model.
    pub graph: String,
    /// By matmul, and then by tiling.
    matmuls: BTreeMap<String, BTreeMap<String, Outcome>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A step of a few layers with this tiling, and with the usual one just before.
    Timed { step_ns: u64, usual_step_ns: u64 },
    /// Its results differ from the interpreter's.
    Wrong,
}

impl Tuning {
    pub(super) fn new(card: String, target: String, graph: String) -> Self {
        Self { version: VERSION, card, target, graph, matmuls: BTreeMap::new() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (json, name): (Value, _) = (read_json(path)?, path.display());
        let version = json["version"].as_u64().with_context(|| format!("{name} is not a tuning file"))?;
        ensure!(version == VERSION, "{name} has version {version}, and this Ingot reads only {VERSION}");
        serde_json::from_value(json).with_context(|| format!("{name} is damaged"))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_whole(path, &serde_json::to_vec_pretty(self)?)
    }

    /// As [`Self::write`], and makes the file's folder.
    pub(super) fn store(&self, path: &Path) -> Result<()> {
        path.parent()
            .map(fs::create_dir_all)
            .transpose()
            .with_context(|| format!("cannot write {}", path.display()))?;
        self.write(path)
    }

    pub(super) fn has(&self, trial: &Trial) -> bool {
        self.matmuls.get(&trial.matmul).is_some_and(|tried| tried.contains_key(&trial.tiling))
    }

    pub(super) fn add(&mut self, trial: &Trial, outcome: Outcome) {
        self.matmuls.entry(trial.matmul.clone()).or_default().insert(trial.tiling.clone(), outcome);
    }

    /// The fastest tiling of each matmul, where that beats the usual one.
    pub fn winners(&self) -> BTreeMap<String, String> {
        let winner = |(matmul, tried): (&String, &BTreeMap<String, Outcome>)| {
            let gains = tried.iter().map(|(tiling, outcome)| (tiling, outcome.gain()));
            let (tiling, _) =
                gains.filter(|&(_, gain)| gain >= LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1))?;
            Some((matmul.clone(), tiling.clone()))
        };
        self.matmuls.iter().filter_map(winner).collect()
    }
}

impl Outcome {
    fn gain(self) -> f64 {
        match self {
            Self::Timed { step_ns, usual_step_ns } => 1.0 - step_ns as f64 / usual_step_ns as f64,
            Self::Wrong => 0.0,
        }
    }
}

impl Display for Tuning {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let outcomes = || self.matmuls.values().flat_map(BTreeMap::values);
        write!(
            f,
            "tuned for the {}: {} of {} matmuls have a faster tiling; {} tilings were tried, and {} were wrong",
            self.card,
            self.winners().len(),
            self.matmuls.len(),
            outcomes().count(),
            outcomes().filter(|&&outcome| outcome == Outcome::Wrong).count(),
        )
    }
}
