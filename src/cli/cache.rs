//! `ingot cache`: shows and trims the compile cache.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, HumanDuration};
use ingot::runtime::artifact::{Artifact, Cache, Entry, Header};
use ingot::{BUILD, compile_cache, parse_size};
use tabwriter::TabWriter;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the entries, the most recently used first
    List,
    /// Remove the entries that this build cannot use, and the least recently used beyond the size cap
    Prune {
        /// Keep at most this much, such as 500M [default: INGOT_CACHE_SIZE, or 2G]
        #[arg(long, value_name = "BYTES", value_parser = parse_size)]
        max_size: Option<usize>,
        /// Also remove the entries that have not been used for this many days
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,
        /// Remove every entry
        #[arg(long)]
        all: bool,
    },
}

pub fn run(action: Action) -> Result<()> {
    let cache = compile_cache()?;
    let Action::Prune { max_size, older_than, all } = action else { return list(&cache) };
    let longest_idle = older_than.map_or(Duration::MAX, |days| Duration::from_hours(24 * u64::from(days)));
    let cache = Cache { max_bytes: max_size.map_or(cache.max_bytes, |bytes| bytes as u64), ..cache };
    let removed = cache
        .prune(|entry| all || entry.idle > longest_idle || Artifact::read(&entry.path, BUILD).is_err())?;
    Ok(writeln!(io::stdout(), "removed {}, and kept {}", total(&removed), total(&cache.entries()))?)
}

fn list(cache: &Cache) -> Result<()> {
    let (entries, mut out) = (cache.entries(), TabWriter::new(io::stdout()));
    if !entries.is_empty() {
        writeln!(out, "KEY\tSIZE\tLAST USED\tMODEL")?;
    }
    for entry in &entries {
        let (size, idle) = (HumanBytes(entry.bytes), HumanDuration(entry.idle));
        let model = Header::read(&entry.path).map_or("damaged".to_owned(), |header| describe(&header));
        writeln!(out, "{:.12}\t{size}\t{idle} ago\t{model}", entry.name())?;
    }
    let cap = HumanBytes(cache.max_bytes);
    writeln!(out, "{} in {}, which is capped at {cap}", total(&entries), cache.folder.display())?;
    Ok(out.flush()?)
}

/// An entry serves every checkpoint of a shape, so it has no model's name.
fn describe(Header { build, settings, inputs, .. }: &Header) -> String {
    let config = |key: &str| &inputs["config"][key];
    format!(
        "{} {}×{}, {} for {}, {} buckets up to {} tokens{}",
        config("architecture").as_str().unwrap_or_default(),
        config("num_hidden_layers"),
        config("hidden_size"),
        settings.dtype,
        settings.target,
        inputs["buckets"].as_array().map_or(0, Vec::len),
        settings.max_num_batched_tokens,
        if build == BUILD { "" } else { " (from another build)" },
    )
}

fn total(files: &[Entry]) -> String {
    let (noun, bytes) =
        (if files.len() == 1 { "file" } else { "files" }, files.iter().map(|file| file.bytes));
    format!("{} {noun} ({})", files.len(), HumanBytes(bytes.sum()))
}
