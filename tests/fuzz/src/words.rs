//! A mutation that often leaves a text well formed, and so reaches what lies behind its parser.

use std::sync::LazyLock;

use regex::{Captures, Regex};

const EDGES: [&str; 14] = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "65536",
    "16777216",
    "4294967296",
    "18446744073709551615",
    "1e308",
    "1e-320",
    "NaN",
    "null",
];

/// Replaces a word, once or throughout, with another of the text's own or with a number at some limit.
pub fn swap_words(input: &[u8], seed: u32) -> Option<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new("[%@]?[A-Za-z0-9_.]+").unwrap());

    let (text, mut rng) = (str::from_utf8(input).ok()?, fastrand::Rng::with_seed(seed.into()));
    let words: Vec<_> = WORD.find_iter(text).collect();
    let (old, is_throughout) = (*rng.choice(&words)?, rng.bool());
    let new = if rng.u8(..4) == 0 { rng.choice(EDGES)? } else { rng.choice(&words)?.as_str() };
    let swap = |found: &Captures| {
        let word = found.get_match();
        let is_chosen = word == old || (is_throughout && word.as_str() == old.as_str());
        if is_chosen { new } else { word.as_str() }.to_owned()
    };
    Some(WORD.replace_all(text, swap).into_owned())
}
