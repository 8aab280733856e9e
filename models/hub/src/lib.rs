//! Fetches a model's files from the Hugging Face Hub into the cache that Hugging Face's own tools use.

mod progress;

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{env, fs};

use anyhow::{Error, Result, anyhow, ensure};
use hf_hub::{HFClient, HFError};

use progress::Bar;

/// One revision of a model on the Hub.
pub struct Repo {
    id: String,
    revision: String,
    cache: PathBuf,
}

impl Repo {
    /// `None` if `id` is not of the form `owner/name` or `name`. `download_dir` replaces the standard cache.
    pub fn new(id: &str, revision: Option<&str>, download_dir: Option<&Path>) -> Option<Self> {
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        id.splitn(2, '/').all(is_name).then(|| Self {
            id: id.to_owned(),
            revision: revision.unwrap_or("main").to_owned(),
            cache: download_dir.map_or_else(hf_hub::resolve_cache_dir, Path::to_owned),
        })
    }

    /// The folder of whichever files are already cached. Uses no network.
    pub fn cached(&self) -> Option<PathBuf> {
        Some(self.root().join("snapshots").join(self.commit())).filter(|folder| folder.is_dir())
    }

    /// Downloads those of `files` that the model has and the cache lacks, and returns their folder.
    pub fn download(&self, files: &[impl ToString]) -> Result<PathBuf> {
        ensure!(
            !is_offline(),
            "`{}` is not a folder, {} lacks some or all of its files, and HF_HUB_OFFLINE forbids downloading",
            self.id,
            self.cache.display()
        );
        disable_telemetry();
        let (owner, name) = hf_hub::split_id(&self.id);
        let model = HFClient::builder().cache_dir(&self.cache).build_sync()?.model(owner, name);
        let request = model
            .snapshot_download()
            .revision(self.commit())
            .allow_patterns(files.iter().map(ToString::to_string).collect());
        request.progress(Bar::new(&self.id)).send().map_err(|error| self.explain(error))
    }

    fn root(&self) -> PathBuf {
        self.cache.join(format!("models--{}", self.id.replace('/', "--")))
    }

    /// The commit that the revision named when it was first cached, so that files never mix versions.
    /// Otherwise the revision itself.
    fn commit(&self) -> String {
        let recorded = fs::read_to_string(self.root().join("refs").join(&self.revision));
        recorded.as_deref().map_or(&*self.revision, str::trim).to_owned()
    }

    fn explain(&self, error: HFError) -> Error {
        let (id, revision) = (&self.id, self.commit());
        let (status, code) = match &error {
            HFError::Http { context }
            | HFError::AuthRequired { context }
            | HFError::Forbidden { context } => (context.status.as_u16(), context.error_code.as_deref()),
            HFError::RepoNotFound { context, .. } | HFError::RevisionNotFound { context, .. } => {
                (404, context.as_ref().and_then(|context| context.error_code.as_deref()))
            }
            _ => (0, None),
        };
        match (status, code) {
            (_, Some("GatedRepo")) => anyhow!(
                "`{id}` is gated: accept its terms at https://huggingface.co/{id}, then set HF_TOKEN or run \
                 `hf auth login`"
            ),
            (_, Some("RevisionNotFound")) => anyhow!("`{id}` has no revision `{revision}`"),
            (401 | 403 | 404, _) => anyhow!(
                "`{id}` is not a folder, and the Hub shows no such model (HTTP {status}); check the name, and \
                 for a private model set HF_TOKEN or run `hf auth login`"
            ),
            _ => Error::new(error).context(format!("cannot download `{id}` from the Hub")),
        }
    }
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// The Hub client's transfers report on themselves by default, and only the environment can stop that.
fn disable_telemetry() {
    static DISABLED: Once = Once::new();
    // SAFETY: Rust locks its own uses of the environment. This runs once, before the client starts the
    // threads whose C code (the resolver's) reads it.
    DISABLED.call_once(|| unsafe { env::set_var("HF_HUB_DISABLE_TELEMETRY", "1") });
}
