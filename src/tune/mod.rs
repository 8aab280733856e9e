//! Times other tilings of a model's matmuls on the GPU that is present, and remembers the faster ones.

mod bench;
mod record;
mod trials;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ingot_codegen::{Matmul, Nvrtc, Tiling};
use ingot_runtime::artifact::digest;
use ingot_runtime::cuda::Gpu;

use self::bench::Bench;
pub use self::record::Tuning;
use crate::compile::graph_digest;
use crate::parallel::refuse_ranks;
use crate::{Compilation, cache_dir};

impl Compilation {
    /// Adds to the stored tuning for about `budget`, or until no candidate is left, and takes up its winners.
    pub fn tune(&mut self, budget: Duration) -> Result<Tuning> {
        refuse_ranks("--tune", self.settings.tensor_parallel_size)?;
        let gpu = Gpu::open().context("--tune needs a GPU")?;
        let (card, own, wanted) = (gpu.name()?, gpu.target()?, self.target()?);
        ensure!(own == wanted, "--tune measures this {card}, which is {own}, but the target is {wanted}");
        let path = self.tuning_folder()?.join(file_name(&card));
        let empty = Tuning::new(card, own.to_string(), graph_digest(&self.trace()?));
        let mut tuning = stored(&path).unwrap_or(empty);

        let mut trials = trials::most_promising_first(&self.plan(None, &|_, _| {})?, &own)?;
        trials.retain(|trial| !tuning.has(trial));
        let (nvrtc, start) = (Nvrtc::find(&cache_dir())?, Instant::now());
        let mut bench = Bench::new(self, gpu, &nvrtc)?;
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} tilings, {elapsed} of {msg}")?;
        let progress = ProgressBar::new(trials.len() as u64).with_style(style);
        progress.set_message(format!("{}s", budget.as_secs()));
        // A batch compiles in parallel.
        for batch in trials.chunks(thread::available_parallelism()?.get()) {
            for (trial, outcome) in bench.run(batch)? {
                tuning.add(trial, outcome);
            }
            tuning.store(&path)?;
            progress.inc(batch.len() as u64);
            if start.elapsed() >= budget {
                break;
            }
        }
        progress.finish_and_clear();
        self.settings.tilings = tuning.winners();
        Ok(tuning)
    }

    /// Takes up the winners of a tuning that was exported.
    pub fn use_tuning(&mut self, tuning: &Tuning) -> Result<()> {
        let (Tuning { card, target, graph, .. }, wanted) = (tuning, &self.settings.target);
        ensure!(target == wanted, "it is for the {card}, which is {target}, but the target is {wanted}");
        ensure!(*graph == graph_digest(&self.trace()?), "it is for another model or --dtype");
        if let Some(own) = self.present_card()? {
            ensure!(*card == own, "it is for the {card}, but this GPU is the {own}");
        }
        self.settings.tilings = tuning.winners();
        Ok(())
    }

    /// Takes up what earlier tuning found for this model on this card, unless there are tilings already.
    pub(crate) fn with_stored_tuning(mut self) -> Result<Self> {
        // Naming the model's folder takes a trace, which a start with no tunings can spare.
        if self.settings.tilings.is_empty()
            && tunings().exists()
            && let folder = self.tuning_folder()?
            && folder.exists()
            && let Some(tuning) = self.present_card()?.and_then(|card| stored(&folder.join(file_name(&card))))
        {
            self.settings.tilings = tuning.winners();
        }
        Ok(self)
    }

    /// The tuned tiling of a matmul, or else its most promising. See [`ingot_codegen::Chooser`].
    pub(crate) fn chooser(&self) -> impl Fn(&Matmul, &[Tiling]) -> Tiling + Sync {
        |matmul, tilings| choose(&self.settings.tilings, matmul, tilings)
    }

    fn tuning_folder(&self) -> Result<PathBuf> {
        Ok(tunings().join(graph_digest(&self.trace()?)))
    }

    /// The name of this machine's GPU, if it is of the target's kind.
    fn present_card(&self) -> Result<Option<String>> {
        Gpu::of_target(&self.target()?)?.map(|gpu| gpu.name()).transpose()
    }
}

/// A tiling that this build no longer offers gives way to the usual one.
fn choose(tuned: &BTreeMap<String, String>, matmul: &Matmul, tilings: &[Tiling]) -> Tiling {
    let named = |name: &String| tilings.iter().find(|tiling| tiling.to_string() == *name);
    *tuned.get(&key(matmul)).and_then(named).unwrap_or(&tilings[0])
}

/// Identifies a matmul by its shape, and by everything that is fused with it.
fn key(matmul: &Matmul) -> String {
    format!("{}x{}x{}-{:.8}", matmul.rows, matmul.cols, matmul.depth, digest(&matmul.kernel.to_string()))
}

fn tunings() -> PathBuf {
    cache_dir().join("tuning")
}

fn file_name(card: &str) -> String {
    card.replace(|c: char| !c.is_ascii_alphanumeric(), "-") + ".json"
}

/// A stored tuning is only a saving, so one that cannot be read stops nothing.
fn stored(path: &Path) -> Option<Tuning> {
    path.exists().then(|| Tuning::read(path))?.inspect_err(|error| tracing::warn!("{error:#}")).ok()
}
