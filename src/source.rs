//! Turns a MODEL argument into a folder that holds the files a command needs.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ingot_hub::Repo;
use ingot_models::{CONFIG_FILE, ENTRY_FILES, weight_files};
use ingot_runtime::artifact::{EXTENSION, Header, ModelName};

use crate::CompileOptions;

/// The forms of a tokenizer. The first that a model has counts.
const TOKENIZERS: [&[&str]; 2] = [&["tokenizer.json"], &["vocab.json", "merges.txt"]];

/// Files that shape text handling, and that a model may lack.
const OPTIONAL_FILES: [&str; 6] = [
    "added_tokens.json",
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

/// The folder with a model's tokenizer, which is found without its weights.
pub fn text_folder(options: &CompileOptions) -> Result<PathBuf> {
    let header = artifact_path(&options.model).map(Header::read).transpose()?;
    Source::new(options, header.as_ref())?.with_text()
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
        self.fetch(|folder| has_all(folder, [CONFIG_FILE]), |repo| repo.download(&[CONFIG_FILE]))
    }

    /// Everything but the weights.
    pub fn with_text(&self) -> Result<PathBuf> {
        let has_text = |folder: &Path| {
            has_all(folder, [CONFIG_FILE]) && TOKENIZERS.iter().any(|files| has_all(folder, *files))
        };
        self.fetch(has_text, |repo| {
            // The tokenizer comes last, so that an interrupted download never looks complete.
            repo.download(&[&OPTIONAL_FILES[..], &[CONFIG_FILE]].concat())?;
            download_first(repo, TOKENIZERS)
        })
    }

    pub fn with_weights(&self) -> Result<PathBuf> {
        self.with_text()?;
        let has_weights = |folder: &Path| weight_files(folder).is_ok_and(|files| has_all(folder, files));
        self.fetch(has_weights, |repo| {
            let folder = download_first(repo, ENTRY_FILES.chunks(1))?;
            let files = weight_files(&folder)?;
            if has_all(&folder, &files) { Ok(folder) } else { repo.download(&Vec::from_iter(files)) }
        })
    }

    /// Uses the network only if the cached folder is not complete.
    fn fetch(
        &self,
        is_complete: impl Fn(&Path) -> bool,
        download: impl FnOnce(&Repo) -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let Some(repo) = &self.repo else { return Ok(PathBuf::from(&self.model.name)) };
        repo.cached().filter(|folder| is_complete(folder)).map_or_else(|| download(repo), Ok)
    }
}

/// Downloads the first of these sets of files that the model has. If it has none, their reader says so.
fn download_first<'a>(repo: &Repo, choices: impl IntoIterator<Item = &'a [&'a str]>) -> Result<PathBuf> {
    let mut folder = PathBuf::new();
    for files in choices {
        folder = repo.download(files)?;
        if has_all(&folder, files) {
            break;
        }
    }
    Ok(folder)
}

fn has_all(folder: &Path, files: impl IntoIterator<Item: AsRef<Path>>) -> bool {
    files.into_iter().all(|file| folder.join(file).exists())
}
