//! Checks that a draft model's ids mean what the target's do.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use ingot_models::Config;
use serde_json::{Map, Value};

use crate::CompileOptions;
use crate::source::text_folder;

/// Downloads no weights.
pub fn refuse_another(target: &CompileOptions, draft: &CompileOptions) -> Result<()> {
    let read = |options: &CompileOptions| {
        let folder = text_folder(options)?;
        anyhow::Ok((Config::read_with(&folder, &options.families)?.vocab_size, token_ids(&folder)))
    };
    let ((size, ids), (draft_size, draft_ids)) = (read(target)?, read(draft)?);
    let refusal = format!("the draft model {} has another vocabulary than {}", draft.model, target.model);
    ensure!(size == draft_size, "{refusal}: its vocab_size is {draft_size}, not {size}");
    // A fine-tune may rename spare tokens, so only those that both have are compared.
    for (token, draft_id) in &draft_ids {
        if let Some(id) = ids.get(token).filter(|&id| id != draft_id) {
            bail!("{refusal}: its token {token:?} is {draft_id}, not {id}");
        }
    }
    Ok(())
}

/// Empty for a model with no tokenizer, which a draft model does not need.
fn token_ids(folder: &Path) -> Map<String, Value> {
    let read = |(file, pointer): (&str, &str)| {
        let mut json: Value = serde_json::from_slice(&fs::read(folder.join(file)).ok()?).ok()?;
        json.pointer_mut(pointer)?.as_object_mut().map(std::mem::take)
    };
    [("tokenizer.json", "/model/vocab"), ("vocab.json", "")].into_iter().find_map(read).unwrap_or_default()
}
