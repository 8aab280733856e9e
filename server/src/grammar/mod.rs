//! Structured output: holds a sequence to a JSON schema, a regex, a list of choices or a grammar.

mod gbnf;
mod recent;
mod spec;
mod workshop;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ingot_runtime::request::{Grammar, Guide};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use self::recent::Recent;
pub use self::spec::OutputFormat;
use self::workshop::Workshop;
use crate::error::{Error, Result};
use crate::limits::GRAMMAR_TIMEOUT;
use crate::text::{THINK_END, THINK_START, Thinking, Tokenizer};

const KEPT_GRAMMARS: usize = 16;

/// Compiles grammars for one model.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    eos: Vec<u32>,
    vocabulary: usize,
    /// Built on first use: it takes a while, and most servers never need it.
    compiler: OnceLock<Result<(Arc<ParserFactory>, Workshop), String>>,
    /// Clients send the same schema with every request.
    recent: Recent<(String, Thinking), Arc<dyn Grammar>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, eos: Vec<u32>, vocabulary: usize) -> Self {
        Self { tokenizer, eos, vocabulary, compiler: OnceLock::new(), recent: Recent::new(KEPT_GRAMMARS) }
    }

    /// The grammar binds the answer alone, not any reasoning before it.
    pub fn compile(&self, format: &OutputFormat, thinking: Thinking) -> Result<Arc<dyn Grammar>> {
        let compile =
            |lark| self.recent.get_or_make((lark, thinking), |(lark, _)| self.compile_lark(lark, thinking));
        format.to_lark().and_then(compile).map_err(|error| {
            // Later lines quote the whole grammar.
            let reason = error.to_string();
            let reason = reason.lines().next().unwrap_or_default();
            Error::invalid("structured_outputs", format!("cannot constrain the output: {reason:.400}"))
        })
    }

    fn compile_lark(&self, lark: &str, thinking: Thinking) -> anyhow::Result<Arc<dyn Grammar>> {
        let grammar = TopLevelGrammar::from_lark(lark.to_owned());
        let build = || anyhow::Ok((Arc::new(self.build_factory()?), Workshop::new()?));
        let compiler = self.compiler.get_or_init(|| build().map_err(|error| error.to_string()));
        let (factory, workshop) = compiler.as_ref().map_err(|reason| anyhow::anyhow!("{reason}"))?;

        let shared = factory.clone();
        let matcher = workshop.run(GRAMMAR_TIMEOUT, move || {
            let mut matcher = Matcher::new(shared.create_parser(grammar));
            // A grammar that is too costly, or that nothing satisfies, shows in its first mask.
            matcher.compute_mask_or_eos()?;
            Ok(matcher)
        })?;
        let tags = self.tokenizer.id(THINK_START).zip(self.tokenizer.id(THINK_END));
        let reasoning = tags.filter(|_| thinking != Thinking::Over).map(|(start, end)| {
            let free = factory.tok_env().tok_trie().eos_token_set().negated();
            Reasoning { underway: thinking == Thinking::Underway, start, end, free }
        });
        Ok(Arc::new(Compiled(Mutex::new(Cursor { matcher, reasoning }))))
    }

    fn build_factory(&self) -> anyhow::Result<ParserFactory> {
        anyhow::ensure!(!self.eos.is_empty(), "the model has no end-of-sequence token");
        let word = |id| {
            let marker = self.tokenizer.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(self.tokenizer.bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..self.vocabulary as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, self.eos[0]), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.eos)));
        let mut factory = ParserFactory::new_simple(&environment)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// A cursor at the start of its grammar.
struct Compiled(Mutex<Cursor>);

impl Grammar for Compiled {
    fn start(&self) -> Box<dyn Guide> {
        let start = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Box::new(Cursor { matcher: start.matcher.deep_clone(), reasoning: start.reasoning.clone() })
    }
}

struct Cursor {
    matcher: Matcher,
    /// Absent once the answer has begun.
    reasoning: Option<Reasoning>,
}

#[derive(Clone)]
struct Reasoning {
    underway: bool,
    start: u32,
    end: u32,
    /// Every token but those that would end the reply before its answer.
    free: SimpleVob,
}

impl Guide for Cursor {
    fn advance(&mut self, token: Option<u32>) -> anyhow::Result<Vec<u32>> {
        match (token, &mut self.reasoning) {
            (None, _) => {}
            (Some(token), Some(Reasoning { underway: true, end, .. })) if token == *end => {
                self.reasoning = None
            }
            (Some(token), Some(reasoning)) if reasoning.underway || token == reasoning.start => {
                reasoning.underway = true;
            }
            (Some(token), _) => {
                self.reasoning = None;
                self.matcher.consume_token(token)?;
            }
        }
        if let Some(Reasoning { underway: true, free, .. }) = &self.reasoning {
            return Ok(free.as_slice().to_vec());
        }
        let mut mask = self.matcher.compute_mask_or_eos()?;
        if let Some(reasoning) = &self.reasoning {
            mask.allow_token(reasoning.start);
        }
        Ok(mask.as_slice().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const WORDS: [&str; 5] = ["end", THINK_START, THINK_END, "yes", "no"];

    fn grammars() -> Grammars {
        let vocab: serde_json::Map<_, _> =
            WORDS.iter().zip(0..).map(|(&word, id)| (word.into(), json!(id))).collect();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "no"});
        let tokenizer = Tokenizer::parse(&json!({"version": "1.0", "model": model}).to_string()).unwrap();
        Grammars::new(Arc::new(tokenizer), vec![0], WORDS.len())
    }

    /// The words that may follow `reply`, when the answer must be "yes".
    fn allowed_after(grammars: &Grammars, thinking: Thinking, reply: &[u32]) -> Vec<&'static str> {
        let mut guide = grammars.compile(&OutputFormat::Regex(" yes".into()), thinking).unwrap().start();
        let first = guide.advance(None).unwrap();
        let mask = reply.iter().fold(first, |_, &token| guide.advance(Some(token)).unwrap());
        WORDS.into_iter().zip(0..).filter(|(_, id)| mask[0] >> id & 1 == 1).map(|(word, _)| word).collect()
    }

    #[test]
    fn a_grammar_binds_the_answer_but_not_the_reasoning() {
        // One for all, so that a kept grammar must start afresh each time.
        let grammars = grammars();
        assert_eq!(allowed_after(&grammars, Thinking::Over, &[]), ["yes"]);
        assert_eq!(allowed_after(&grammars, Thinking::Possible, &[]), [THINK_START, "yes"]);
        assert_eq!(allowed_after(&grammars, Thinking::Possible, &[3]), ["end"]);
        assert_eq!(allowed_after(&grammars, Thinking::Possible, &[1, 4]), WORDS[1..]);
        assert_eq!(allowed_after(&grammars, Thinking::Underway, &[4, 2]), ["yes"]);
    }
}
