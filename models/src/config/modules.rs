//! The lists of names and patterns by which quantisation configs pick modules.

use anyhow::{Context, Result};
use regex::Regex;
use serde::Serialize;

use crate::weights::unwrapped;

/// The class that stands for every projection.
const ALL: &str = "Linear";

#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Modules {
    entries: Vec<String>,
    #[serde(skip)]
    patterns: Vec<Regex>,
}

impl Modules {
    pub fn all() -> Self {
        Self::named(ALL)
    }

    pub fn named(name: &str) -> Self {
        Self { entries: vec![name.to_owned()], patterns: Vec::new() }
    }

    /// An entry that starts with `re:` is a pattern for the start of a name.
    pub fn parse(entries: Vec<String>) -> Result<Self> {
        let compile = |pattern: &str| {
            Regex::new(&format!("^(?:{pattern})")).with_context(|| format!("cannot use `re:{pattern}`"))
        };
        let patterns = entries.iter().filter_map(|entry| entry.strip_prefix("re:")).map(compile);
        Ok(Self { patterns: patterns.collect::<Result<_>>()?, entries })
    }

    pub fn is_all(&self) -> bool {
        self.entries.iter().any(|entry| entry == ALL)
    }

    /// A plain entry matches whole parts of a name, so `gate` leaves `gate_proj` alone.
    pub fn contains(&self, module: &str) -> bool {
        let dotted = |name: &str| format!(".{}.", unwrapped(name).trim_matches('.'));
        self.is_all()
            || self.entries.iter().any(|entry| dotted(module).contains(&dotted(entry)))
            || self.patterns.iter().any(|pattern| pattern.is_match(module))
    }
}
