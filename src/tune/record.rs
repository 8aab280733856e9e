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

use super::choices::Choices;
use super::trials::{Kind, Trial};

const VERSION: u64 = 1;

/// The share of a step that a candidate must save, so that noise alone does not choose it.
const LEAST_GAIN: f64 = 0.005;

const KINDS: [Kind; 3] = [Kind::Tiling, Kind::Fusion, Kind::Attention];

/// By subject, and then by candidate.
type Table = BTreeMap<String, BTreeMap<String, Outcome>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    version: u64,
    pub card: String,
    pub target: String,
    /// The digest of the traced model.
    pub graph: String,
    matmuls: Table,
    #[serde(default)]
    fusions: Table,
    #[serde(default)]
    attentions: Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A step of a few layers with this candidate, and with the usual one just before.
    Timed { step_ns: u64, usual_step_ns: u64 },
    /// Its results differ from the interpreter's.
    Wrong,
}

impl Tuning {
    pub(super) fn new(card: String, target: String, graph: String) -> Self {
        let (matmuls, fusions, attentions) = Default::default();
        Self { version: VERSION, card, target, graph, matmuls, fusions, attentions }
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
        self.table(trial.kind).get(&trial.subject).is_some_and(|tried| tried.contains_key(&trial.candidate))
    }

    pub(super) fn add(&mut self, trial: &Trial, outcome: Outcome) {
        let table = match trial.kind {
            Kind::Tiling => &mut self.matmuls,
            Kind::Fusion => &mut self.fusions,
            Kind::Attention => &mut self.attentions,
        };
        table.entry(trial.subject.clone()).or_default().insert(trial.candidate.clone(), outcome);
    }

    /// The fastest candidate for each subject, where that beats the usual one.
    pub fn winners(&self) -> Choices {
        KINDS.into_iter().flat_map(|kind| self.winners_of(kind)).collect()
    }

    pub(super) fn winners_of(&self, kind: Kind) -> Choices {
        let winner = |(subject, tried): (&String, &BTreeMap<String, Outcome>)| {
            let gains = tried.iter().map(|(candidate, outcome)| (candidate, outcome.gain()));
            let (candidate, _) =
                gains.filter(|&(_, gain)| gain >= LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1))?;
            Some((subject.clone(), candidate.clone()))
        };
        self.table(kind).iter().filter_map(winner).collect()
    }

    fn table(&self, kind: Kind) -> &Table {
        match kind {
            Kind::Tiling => &self.matmuls,
            Kind::Fusion => &self.fusions,
            Kind::Attention => &self.attentions,
        }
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
        let outcomes =
            || KINDS.into_iter().flat_map(|kind| self.table(kind).values().flat_map(BTreeMap::values));
        let [tilings, fusions, attentions] =
            KINDS.map(|kind| format!("{} of {}", self.winners_of(kind).len(), self.table(kind).len()));
        write!(
            f,
            "tuned for the {}: {tilings} matmuls have a faster tiling, {fusions} buckets faster fusions, and \
             {attentions} a faster attention kernel; {} candidates were tried, and {} were wrong",
            self.card,
            outcomes().count(),
            outcomes().filter(|&&outcome| outcome == Outcome::Wrong).count(),
        )
    }
}
