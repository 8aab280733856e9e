//! Times other tilings, fusions and attention kernels on the GPU that is present, and remembers the faster ones.

mod bench;
pub(crate) mod choices;
mod record;
mod trials;
mod variants;

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ingot_codegen::{Matmul, Nvrtc, Tiling};
use ingot_runtime::cuda::Gpu;

use self::bench::Bench;
pub use self::record::Tuning;
use self::trials::Kind;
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

        let nvrtc = Nvrtc::find(&cache_dir())?;
        let (mut bench, start) = (Bench::new(self, gpu, &nvrtc)?, Instant::now());
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} candidates, {elapsed} of {msg}")?;
        let progress = ProgressBar::no_length().with_style(style);
        progress.set_message(format!("{}s", budget.as_secs()));
        // Other fusions have other matmuls, so a new winner among them calls for new trials.
        'listing: loop {
            self.settings.tuned = tuning.winners();
            let fusions = tuning.winners_of(Kind::Fusion);
            let mut trials =
                trials::most_promising_first(&self.plan(None, &|_, _| {})?, bench.variants(), &own)?;
            trials.retain(|trial| !tuning.has(trial));
            progress.set_length(progress.position() + trials.len() as u64);
            // A batch compiles in parallel.
            for batch in trials.chunks(thread::available_parallelism()?.get()) {
                for (trial, outcome) in bench.run(batch, &tuning.winners())? {
                    tuning.add(trial, outcome);
                }
                tuning.store(&path)?;
                progress.inc(batch.len() as u64);
                if start.elapsed() >= budget {
                    break;
                } else if tuning.winners_of(Kind::Fusion) != fusions {
                    continue 'listing;
                }
            }
            break;
        }
        progress.finish_and_clear();
        self.settings.tuned = tuning.winners();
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
        self.settings.tuned = tuning.winners();
        Ok(())
    }

    /// Takes up what earlier tuning found for this model on this card, unless it is tuned already.
    pub(crate) fn with_stored_tuning(mut self) -> Result<Self> {
        // Naming the model's folder takes a trace, which a start with no tunings can spare.
        if self.settings.tuned.is_empty()
            && tunings().exists()
            && let folder = self.tuning_folder()?
            && folder.exists()
            && let Some(tuning) = self.present_card()?.and_then(|card| stored(&folder.join(file_name(&card))))
        {
            self.settings.tuned = tuning.winners();
        }
        Ok(self)
    }

    /// The tuned tiling of a matmul, or else its most promising. See [`ingot_codegen::Chooser`].
    pub(crate) fn chooser(&self) -> impl Fn(&Matmul, &[Tiling]) -> Tiling + Sync {
        |matmul, tilings| choices::tiling(&self.settings.tuned, matmul, tilings)
    }

    fn tuning_folder(&self) -> Result<PathBuf> {
        Ok(tunings().join(graph_digest(&self.trace()?)))
    }

    /// The name of this machine's GPU, if it is of the target's kind.
    fn present_card(&self) -> Result<Option<String>> {
        Gpu::of_target(&self.target()?)?.map(|gpu| gpu.name()).transpose()
    }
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
