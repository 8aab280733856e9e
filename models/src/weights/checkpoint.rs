//! Matches a checkpoint's tensors with the names that a model asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::plan::Part;
use rayon::prelude::*;

use super::View;
use super::files::stored_tensors;
use super::stored::{Stored, StoredMatrix};

const EMBEDDINGS: &str = "embed_tokens.weight";
const GPT2_EMBEDDINGS: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";

/// Modules that checkpoints may or may not nest a model in.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "transformer.", "decoder."];

/// Buffers and KV scales that some checkpoints store, and that change no result.
const EXTRA_SUFFIXES: [&str; 6] =
    [".inv_freq", ".attn.bias", ".attn.masked_bias", ".k_scale", ".v_scale", ".kv_scale"];
const VISION_PREFIXES: [&str; 4] = ["vision_tower.", "vision_model.", "visual.", "multi_modal_projector."];

pub struct Checkpoint {
    /// Keyed by unwrapped name.
    tensors: BTreeMap<String, Stored>,
    has_own_head: OnceLock<bool>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in stored_tensors(folder)? {
            let name = tensor.name.clone();
            if let Some(twin) = tensors.insert(unwrapped(&name).to_owned(), tensor) {
                bail!("the checkpoint has both `{}` and `{name}`, which name the same weight", twin.name);
            }
        }
        Ok(Self { tensors, has_own_head: OnceLock::new() })
    }

    /// The matrix for a part with `cols` columns.
    pub fn find(&self, part: &Part, cols: usize) -> Result<StoredMatrix<'_>> {
        let (full_name, view) = View::parse(&part.name);
        let name = unwrapped(full_name);
        // Tied embeddings may be stored under either name.
        let stand_in = || self.tensors.get(HEAD).filter(|_| name == EMBEDDINGS);
        let tensor = self.tensors.get(name).or_else(stand_in);
        let tensor = tensor.with_context(|| format!("the checkpoint has no tensor `{full_name}`"))?;
        tensor.matrix(view, part.rows, cols)
    }

    /// Checks that these parts, each with its width, are all that the checkpoint holds.
    pub fn check<'a>(&self, parts: impl Iterator<Item = (&'a Part, usize)>) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for (part, cols) in parts {
            self.find(part, cols)?;
            wanted.insert(unwrapped(View::parse(&part.name).0));
        }
        if wanted.contains(EMBEDDINGS) {
            let is_tied = wanted.insert(HEAD);
            ensure!(
                is_tied || self.tensors.contains_key(EMBEDDINGS),
                "the checkpoint has no tensor `{EMBEDDINGS}`, and the model does not tie it to `{HEAD}`"
            );
            ensure!(
                !(is_tied && self.has_own_head()),
                "the model was compiled with tied embeddings, but the checkpoint's `{HEAD}` differs from \
                 them; set `tie_word_embeddings` to false in config.json and compile again"
            );
        }
        match self.tensors.iter().find(|(name, _)| !wanted.contains(name.as_str()) && !is_extra(name)) {
            Some((_, surplus)) => {
                bail!("the model has no use for the checkpoint's tensor `{}`", surplus.name)
            }
            None => Ok(()),
        }
    }

    pub fn has_own_head(&self) -> bool {
        const CHUNK_BYTES: usize = 1 << 20;
        let [Some(head), Some(table)] = [HEAD, EMBEDDINGS].map(|name| self.tensors.get(name)) else {
            return false;
        };
        let [head, table] = [head, table].map(|tensor| tensor.bytes().par_chunks(CHUNK_BYTES));
        *self.has_own_head.get_or_init(|| head.len() != table.len() || head.zip(table).any(|(a, b)| a != b))
    }
}

fn unwrapped(mut name: &str) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    if name == GPT2_EMBEDDINGS { EMBEDDINGS } else { name }
}

fn is_extra(name: &str) -> bool {
    EXTRA_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        || VISION_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
