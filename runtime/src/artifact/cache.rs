//! A folder of artifacts, each named for everything that went into it.

use std::fmt::{self, Display, Formatter};
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Artifact, EXTENSION, Header, Inputs, UNFINISHED_PREFIX, digest};

/// No writer takes this long, so an unfinished file of this age belongs to one that was killed.
const ABANDONED: Duration = Duration::from_secs(600);

/// Where compiled models and NVRTC are kept: `INGOT_CACHE_DIR`, or `ingot` in the user's cache folder.
pub fn cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("INGOT_CACHE_DIR").unwrap_or_else(|| {
        let caches = variable("XDG_CACHE_HOME");
        caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("ingot")
    })
}

pub struct Cache {
    pub folder: PathBuf,
    /// Adding an entry evicts the least recently used ones beyond this size.
    pub max_bytes: u64,
}

/// One of the cache's files.
#[derive(Clone, Debug)]
pub struct Entry {
    pub path: PathBuf,
    pub bytes: u64,
    /// The time since it was last written or hit.
    pub idle: Duration,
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
    /// What the compiler `build` made of these inputs.
    pub fn get(&self, build: &str, inputs: &Inputs) -> Result<Artifact, Miss> {
        let path = self.path(build, inputs);
        if !path.exists() {
            return Err(self.nearest(build, inputs));
        }
        let artifact = Artifact::read(&path, build).map_err(|_| Miss::Damaged)?;
        // A read-only cache still hits.
        _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(artifact)
    }

    /// Writers need no lock: they all write the same bytes, and each file appears whole.
    pub fn put(&self, artifact: &Artifact) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        let path = self.path(&artifact.header.build, &artifact.header.inputs);
        artifact.write(&path)?;
        // The new entry stays even if it alone is too large, or every start would compile.
        let evicted = self.beyond_cap(self.entries()).filter(|entry| entry.path != path);
        if let Err(error) = evicted.chain(self.abandoned()).try_for_each(|entry| entry.remove()) {
            tracing::warn!("the compile cache is over its size: {error:#}");
        }
        Ok(())
    }

    /// The most recently used first.
    pub fn entries(&self) -> Vec<Entry> {
        let is_entry = |file: &Entry| file.path.extension().is_some_and(|extension| extension == EXTENSION);
        self.files().filter(is_entry).sorted_by_key(|entry| entry.idle).collect()
    }

    /// Removes the unwanted entries, then any beyond the cap, and what killed writers left. Returns them all.
    pub fn prune(&self, is_unwanted: impl Fn(&Entry) -> bool) -> Result<Vec<Entry>> {
        let (mut removed, kept): (Vec<_>, _) = self.entries().into_iter().partition(is_unwanted);
        removed.extend(self.beyond_cap(kept).chain(self.abandoned()));
        removed.iter().try_for_each(Entry::remove)?;
        Ok(removed)
    }

    fn beyond_cap(&self, newest_first: Vec<Entry>) -> impl Iterator<Item = Entry> {
        let mut total = 0;
        newest_first.into_iter().skip_while(move |entry| {
            total += entry.bytes;
            total <= self.max_bytes
        })
    }

    fn abandoned(&self) -> impl Iterator<Item = Entry> {
        self.files().filter(|file| file.name().starts_with(UNFINISHED_PREFIX) && file.idle > ABANDONED)
    }

    /// Leaves out any that another process removes meanwhile.
    fn files(&self) -> impl Iterator<Item = Entry> {
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(|file| {
            let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
            let idle = metadata.modified().ok()?.elapsed().unwrap_or_default();
            Some(Entry { path: file.path(), bytes: metadata.len(), idle })
        })
    }

    fn nearest(&self, build: &str, inputs: &Inputs) -> Miss {
        let headers = self.entries().into_iter().filter_map(|entry| Header::read(&entry.path).ok());
        let changes = headers.map(|header| {
            let mut changed = header.inputs.differences(inputs);
            changed.extend((header.build != build).then(|| "compiler".to_owned()));
            changed
        });
        // Another process may just have written an entry with no differences.
        let nearest = changes
            .filter(|changed| !changed.is_empty())
            .min_by_key(|changed| (changed.len(), changed.clone()));
        nearest.map_or(Miss::Empty, Miss::Changed)
    }

    fn path(&self, build: &str, inputs: &Inputs) -> PathBuf {
        self.folder.join(digest(&serde_json::json!([build, inputs]).to_string())).with_extension(EXTENSION)
    }
}

impl Entry {
    /// The file's name without its extension, which for an entry is its key.
    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn remove(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("cannot remove {}", self.path.display())),
        }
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
