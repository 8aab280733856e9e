//! A folder of artifacts, each named for everything that went into it.

use std::env;
use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Artifact, EXTENSION, Header, Inputs, digest};

/// Where compiled models and NVRTC are kept: `INGOT_CACHE_DIR`, or `ingot` in the user's cache folder.
pub fn cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("INGOT_CACHE_DIR").unwrap_or_else(|| {
        let caches = variable("XDG_CACHE_HOME");
        caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("ingot")
    })
}

pub struct Cache {
    folder: PathBuf,
}

/// Why the cache had nothing to give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    Empty,
    Damaged,
    /// The inputs that differ from those of the nearest entry.
    Changed(Vec<String>),
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// What the compiler `build` made of these inputs.
    pub fn get(&self, build: &str, inputs: &Inputs) -> Result<Artifact, Miss> {
        let path = self.path(build, inputs);
        if path.exists() {
            return Artifact::read(&path, build).map_err(|_| Miss::Damaged);
        }
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let changes = entries.filter_map(|path| Header::read(&path).ok()).map(|entry| {
            let mut changed = entry.inputs.differences(inputs);
            changed.extend((entry.build != build).then(|| "compiler".to_owned()));
            changed
        });
        // Another process may be writing an entry with no differences.
        let nearest = changes
            .filter(|changed| !changed.is_empty())
            .min_by_key(|changed| (changed.len(), changed.clone()));
        Err(nearest.map_or(Miss::Empty, Miss::Changed))
    }

    /// Writers need no lock: they all write the same bytes, and each file appears whole.
    pub fn put(&self, artifact: &Artifact) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        artifact.write(&self.path(&artifact.header.build, &artifact.header.inputs))
    }

    fn path(&self, build: &str, inputs: &Inputs) -> PathBuf {
        self.folder.join(digest(&serde_json::json!([build, inputs]).to_string())).with_extension(EXTENSION)
    }
}

impl Display for Miss {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Empty => write!(f, "the cache is empty"),
            Self::Damaged => write!(f, "the entry is damaged"),
            Self::Changed(inputs) => write!(f, "{} changed", inputs.join(", ")),
        }
    }
}
