//! Turns a MODEL argument into a folder that holds the files a command needs.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ingot_hub::Repo;
use ingot_models::{CONFIG_FILE, INDEX_FILE, weight_files};
use ingot_runtime::artifact::{EXTENSION, Header, ModelName};

use crate::CompileOptions;

const TEXT_FILES: [&str; 2] = [CONFIG_FILE, "tokenizer.json"];

/// Files that shape text handling, and that a model may lack.
const OPTIONAL_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// A model's files, which are in a folder or on the Hub.
pub struct Source {
    pub model: ModelName,
    repo: Option<Repo>,
}

/// The folder of a model's config, tokenizer and weights, downloaded first if `model` is a Hub id.
pub fn download(model: &str) -> Result<PathBuf> {
    Source::new(&CompileOptions::new(model), None)?.with_weights()
}

/// The artifact that a MODEL argument names, if it names one.
pub fn artifact_path(model: &str) -> Option<&Path> {
    let path = Path::new(model);
    let has_extension = path.extension().is_some_and(|extension| extension == EXTENSION);
    (path.is_file() || has_extension && !path.is_dir()).then_some(path)
}

impl Source {
    /// The checkpoint that `options` name. If their model is an artifact, `artifact` is its header.
    pub fn new(options: &CompileOptions, artifact: Option<&Header>) -> Result<Self> {
        let named = |name: &String| ModelName { name: name.clone(), revision: None };
        let mut model = match (artifact, &options.weights) {
            (Some(_), Some(weights)) => named(weights),
            (Some(header), None) => {
                header.model.clone().context("the artifact names no model; pass --weights")?
            }
            (None, weights) => {
                ensure!(
                    weights.is_none(),
                    "--weights goes with an artifact, and `{}` is not one",
                    options.model
                );
                named(&options.model)
            }
        };
        model.revision = options.revision.clone().or(model.revision);
        if Path::new(&model.name).is_dir() {
            // An artifact that records this may be served from any directory.
            let name = path::absolute(&model.name)?.to_string_lossy().into_owned();
            return Ok(Self { model: ModelName { name, revision: None }, repo: None });
        }
        let advice = if artifact.is_some() { "; --weights says where an artifact's model is" } else { "" };
        let repo = Repo::new(&model.name, model.revision.as_deref(), options.download_dir.as_deref())
            .with_context(|| format!("`{}` is neither a folder nor a Hub id{advice}", model.name))?;
        Ok(Self { model, repo: Some(repo) })
    }

    pub fn with_config(&self) -> Result<PathBuf> {
        self.fetch(&[], |_| Ok(vec![CONFIG_FILE.to_owned()]))
    }

    /// Everything but the weights.
    pub fn with_text(&self) -> Result<PathBuf> {
        self.fetch(&OPTIONAL_FILES, |_| Ok(TEXT_FILES.map(String::from).into()))
    }

    pub fn with_weights(&self) -> Result<PathBuf> {
        self.fetch(&[&OPTIONAL_FILES[..], &[INDEX_FILE]].concat(), |folder| {
            let text_files = TEXT_FILES.map(String::from);
            Ok(weight_files(folder)?.into_iter().chain(text_files).collect())
        })
    }

    /// Uses the network only if a required file is absent. Those come last, so that an interrupted
    /// download never looks complete.
    fn fetch(&self, optional: &[&str], required: impl Fn(&Path) -> Result<Vec<String>>) -> Result<PathBuf> {
        let Some(repo) = &self.repo else { return Ok(PathBuf::from(&self.model.name)) };
        if let Some(folder) = repo.cached()
            && required(&folder)?.iter().all(|file| folder.join(file).exists())
        {
            return Ok(folder);
        }
        let folder = if optional.is_empty() { PathBuf::new() } else { repo.download(optional)? };
        repo.download(&required(&folder)?)
    }
}
