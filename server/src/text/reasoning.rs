//! Separates a model's reasoning from its answer.

use std::mem;

use super::MarkerScanner;

pub const THINK_START: &str = "<think>";
pub const THINK_END: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The model may open with reasoning, or go straight to its answer.
    Possible,
    Underway,
    Over,
}

impl Thinking {
    /// Templates open the reasoning to force it, and close it to rule it out.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK_START) => Self::Underway,
            prompt if prompt.ends_with(THINK_END) => Self::Over,
            _ => Self::Possible,
        }
    }
}

pub struct ReasoningSplitter {
    thinking: Thinking,
    /// The reply so far, while it may still be the opening tag.
    opening: String,
    /// How many of its bytes are leading whitespace, of which a model may write any amount.
    blank: usize,
    scanner: MarkerScanner,
}

impl ReasoningSplitter {
    pub fn new(thinking: Thinking) -> Self {
        Self { thinking, opening: String::new(), blank: 0, scanner: MarkerScanner::default() }
    }

    /// Returns the reasoning and the answer that `text` adds.
    pub fn push(&mut self, text: String, is_last: bool) -> (String, String) {
        match self.thinking {
            Thinking::Over => (String::new(), text),
            Thinking::Underway => match self.scanner.push(&text, &[THINK_END]) {
                (reasoning, Some(_)) => {
                    self.thinking = Thinking::Over;
                    (reasoning, self.scanner.take_held())
                }
                (reasoning, None) if is_last => (reasoning + &self.scanner.take_held(), String::new()),
                (reasoning, None) => (reasoning, String::new()),
            },
            Thinking::Possible => {
                self.opening += &text;
                let opening = self.opening[self.blank..].trim_start();
                self.blank = self.opening.len() - opening.len();
                if let Some(reasoning) = opening.strip_prefix(THINK_START) {
                    self.thinking = Thinking::Underway;
                    self.push(reasoning.to_owned(), is_last)
                } else if THINK_START.starts_with(opening) && !is_last {
                    Default::default()
                } else {
                    self.thinking = Thinking::Over;
                    (String::new(), mem::take(&mut self.opening))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the reply in pieces of every size.
    fn check(prompt: &str, reply: &str, reasoning: &str, answer: &str) {
        let letters: Vec<char> = reply.chars().collect();
        for size in 1..=letters.len() {
            let mut splitter = ReasoningSplitter::new(Thinking::after(prompt));
            let pieces = letters.chunks(size).map(|piece| (piece.iter().collect(), false));
            let parts = pieces.chain([(String::new(), true)]).map(|(text, last)| splitter.push(text, last));
            assert_eq!(parts.collect::<(String, String)>(), (reasoning.into(), answer.into()), "size {size}");
        }
    }

    #[test]
    fn reasoning_lies_between_the_tags() {
        check("", " \n\n<think>a < b</think>yes", "a < b", "yes");
        check("", "<think>cut short </th", "cut short </th", "");
    }

    #[test]
    fn the_prompt_may_open_or_close_it() {
        check("<think>\n", "hm</think>yes", "hm", "yes");
        check("<think>\n\n</think>\n\n", "<think>no", "", "<think>no");
    }

    #[test]
    fn a_tag_later_in_the_answer_is_text() {
        check("", " <b>use <think></b>", "", " <b>use <think></b>");
        check("", "<thi", "", "<thi");
    }
}
