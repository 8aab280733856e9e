//! GPT-2's tokenizer, for the checkpoints that publish it only as `vocab.json` and `merges.txt`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{read_json, read_optional};

/// Stands for every special token that a checkpoint does not name.
const END_OF_TEXT: &str = "<|endoftext|>";

/// The `tokenizer.json` that the files in `folder` amount to.
pub fn tokenizer_json(folder: &Path, config: &Value, special_tokens: &Map<String, Value>) -> Result<Value> {
    let (vocabulary, merges) =
        (read_json(&folder.join("vocab.json"))?, read_optional(&folder.join("merges.txt"))?);
    let (Some(mut vocabulary), Some(merges)) = (vocabulary.as_object().cloned(), merges) else {
        bail!(
            "{} has neither tokenizer.json nor vocab.json with merges.txt; Ingot does not read a SentencePiece \
             tokenizer.model, but transformers' `save_pretrained` converts one",
            folder.display()
        )
    };
    // Other classes keep the same files, but split text by rules that the files do not state.
    let class = config["tokenizer_class"].as_str().unwrap_or("GPT2Tokenizer");
    ensure!(class.trim_end_matches("Fast") == "GPT2Tokenizer", "a `{class}` needs its tokenizer.json");
    ensure!(config["add_eos_token"] != true, "`add_eos_token` needs a tokenizer.json");

    let added = added_tokens(folder, config, special_tokens, &vocabulary)?;
    for (&id, token) in &added {
        vocabulary.entry(token["content"].as_str().unwrap_or_default()).or_insert(id.into());
    }
    let post_processor = if config["add_bos_token"] == true {
        let start = special_tokens.get("bos_token").and_then(Value::as_str).unwrap_or(END_OF_TEXT);
        prepend(start, vocabulary.get(start).with_context(|| format!("vocab.json lacks `{start}`"))?)
    } else {
        Value::Null
    };
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": config["add_prefix_space"] == true,
        "trim_offsets": true, "use_regex": true,
    });
    Ok(json!({
        "version": "1.0", "added_tokens": Vec::from_iter(added.into_values()), "normalizer": null,
        "pre_tokenizer": byte_level, "post_processor": post_processor, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": Vec::from_iter(merges)},
    }))
}

/// By id. Older checkpoints list them in `added_tokens.json`, and newer ones in the tokenizer's config.
fn added_tokens(
    folder: &Path,
    config: &Value,
    special_tokens: &Map<String, Value>,
    vocabulary: &Map<String, Value>,
) -> Result<BTreeMap<u64, Value>> {
    let plain = |text: &str, id: &Value, special: bool| {
        let token = json!({
            "id": id, "content": text, "special": special, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        });
        Some((id.as_u64()?, token))
    };
    let older = read_json(&folder.join("added_tokens.json"))?;
    let mut added = BTreeMap::new();
    added.extend(older.as_object().into_iter().flatten().filter_map(|(text, id)| plain(text, id, false)));
    let special = special_tokens.values().filter_map(Value::as_str).chain([END_OF_TEXT]);
    added.extend(special.filter_map(|text| plain(text, vocabulary.get(text).or(older.get(text))?, true)));
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let parsed = id.parse::<u64>().ok().zip(token.as_object().cloned());
        let (id, mut token) =
            parsed.with_context(|| format!("`added_tokens_decoder` has a bad entry `{id}`"))?;
        token.insert("id".to_owned(), id.into());
        added.insert(id, token.into());
    }
    Ok(added)
}

fn prepend(token: &str, id: &Value) -> Value {
    let start = json!({"SpecialToken": {"id": token, "type_id": 0}});
    let [first, second] = ["A", "B"].map(|text| json!({"Sequence": {"id": text, "type_id": 0}}));
    json!({
        "type": "TemplateProcessing", "single": [start, first], "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}
