//! Separates tool calls from the rest of a reply, and streams their arguments as they are written.

use std::mem;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::MarkerScanner;
use crate::ToolFormat;

const CALL_START: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

/// More of one call. The first part of each has its name.
#[derive(Debug, PartialEq, Eq)]
pub struct CallPart {
    pub index: usize,
    pub name: Option<String>,
    pub arguments: String,
}

pub struct ToolCallSplitter {
    format: ToolFormat,
    state: State,
    scanner: MarkerScanner,
    /// Text that is content after all, unless a call is recognised in it.
    undecided: String,
    nesting: Nesting,
    calls: usize,
    content: String,
    parts: Vec<CallPart>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Content,
    /// Where a call's object may begin.
    Expecting,
    /// In an object that starts at this offset of `undecided`, having passed this many of its keys.
    Head {
        start: usize,
        keys: usize,
    },
    Arguments,
    /// In a recognised call, after its arguments.
    Tail,
    AfterCall,
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl ToolCallSplitter {
    pub fn new(format: ToolFormat) -> Self {
        Self {
            format,
            state: if format == ToolFormat::Hermes { State::Content } else { State::Expecting },
            scanner: MarkerScanner::default(),
            undecided: String::new(),
            nesting: Nesting::default(),
            calls: 0,
            content: String::new(),
            parts: Vec::new(),
        }
    }

    pub fn calls(&self) -> usize {
        self.calls
    }

    /// Returns the content and the parts of calls that `text` adds.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Vec<CallPart>) {
        text.chars().for_each(|letter| self.read(letter));
        if is_last {
            if self.state != State::AfterCall {
                self.content += &mem::take(&mut self.undecided);
            }
            self.content += &self.scanner.take_held();
        }
        (mem::take(&mut self.content), mem::take(&mut self.parts))
    }

    fn read(&mut self, letter: char) {
        match self.state {
            State::Content => self.read_content(letter),
            State::Expecting if letter == '{' => {
                self.state = State::Head { start: self.undecided.len(), keys: 0 };
                self.read(letter);
            }
            State::Expecting if letter.is_whitespace() => self.undecided.push(letter),
            State::Expecting => {
                self.give_up();
                self.read(letter);
            }
            State::Head { start, keys } => self.read_head(letter, start, keys),
            State::Arguments | State::Tail => self.read_call(letter),
            State::AfterCall => self.read_separator(letter),
        }
    }

    fn read_content(&mut self, letter: char) {
        let markers: &[&str] = if self.format == ToolFormat::Hermes { &[CALL_START] } else { &[] };
        let (content, marker) = self.scanner.push(letter.encode_utf8(&mut [0; 4]), markers);
        self.content += &content;
        if let Some(marker) = marker {
            self.undecided += marker;
            self.state = State::Expecting;
        }
    }

    fn read_head(&mut self, letter: char, start: usize, keys: usize) {
        self.undecided.push(letter);
        let is_syntax = self.nesting.read(letter);
        if is_syntax && letter == ':' && self.nesting.depth == 1 {
            self.state = State::Head { start, keys: keys + 1 };
            // Models write the name and then the arguments, so the call is usually known by its second key.
            let completed = (keys == 1).then(|| format!("{}0}}", &self.undecided[start..]));
            if let Some(Ok(Call { name, arguments: Some(value) })) =
                completed.as_deref().map(serde_json::from_str)
                && value.get() == "0"
            {
                self.begin_call(name, String::new(), State::Arguments);
            }
        } else if self.nesting.depth == 0 {
            match serde_json::from_str(&self.undecided[start..]) {
                // Without a tag, an object that merely has a name is an answer.
                Ok(Call { name, arguments }) if arguments.is_some() || self.format == ToolFormat::Hermes => {
                    let arguments = arguments.map_or("{}", RawValue::get).to_owned();
                    self.begin_call(name, arguments, State::AfterCall);
                }
                _ => self.give_up(),
            }
        }
    }

    fn read_call(&mut self, letter: char) {
        let was_outside = self.nesting.depth == 1;
        let between_values = self.nesting.read(letter) && was_outside;
        if self.nesting.depth == 0 {
            self.state = State::AfterCall;
        } else if between_values && letter == ',' {
            self.state = State::Tail;
        } else if self.state == State::Arguments && !(between_values && letter.is_whitespace()) {
            match self.parts.last_mut() {
                Some(part) => part.arguments.push(letter),
                None => {
                    self.parts.push(CallPart { index: self.calls - 1, name: None, arguments: letter.into() })
                }
            }
        }
    }

    /// Drops the closing tag and the punctuation that follow a call.
    fn read_separator(&mut self, letter: char) {
        if self.undecided.is_empty() && (letter.is_whitespace() || matches!(letter, ';' | ',')) {
            return;
        }
        self.undecided.push(letter);
        if self.undecided == CALL_END {
            self.undecided.clear();
        } else if !CALL_END.starts_with(&self.undecided) {
            self.state = if self.format == ToolFormat::Hermes { State::Content } else { State::Expecting };
            mem::take(&mut self.undecided).chars().for_each(|letter| self.read(letter));
        }
    }

    fn begin_call(&mut self, name: String, arguments: String, state: State) {
        self.parts.push(CallPart { index: self.calls, name: Some(name), arguments });
        self.calls += 1;
        self.undecided.clear();
        self.state = state;
    }

    fn give_up(&mut self) {
        self.content += &mem::take(&mut self.undecided);
        self.state = State::Content;
    }
}

/// How deep inside JSON brackets a text is.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Says whether `letter` lies outside every string.
    fn read(&mut self, letter: char) -> bool {
        let was_in_string = self.in_string;
        match letter {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            '\\' => self.escaped = self.in_string,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
        !was_in_string
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToolFormat::{Hermes, Llama3Json};

    /// Checks the reply in pieces of every size.
    fn check(format: ToolFormat, reply: &str, content: &str, calls: &[(&str, &str)]) {
        let letters: Vec<char> = reply.chars().collect();
        for size in 1..=letters.len() {
            let mut splitter = ToolCallSplitter::new(format);
            let (mut text, mut found) = (String::new(), Vec::<(String, String)>::new());
            let pieces = letters.chunks(size).map(|piece| (piece.iter().collect(), false));
            for (piece, is_last) in pieces.chain([(String::new(), true)]) {
                let (more, parts) = splitter.push(&piece, is_last);
                text += &more;
                for part in parts {
                    found.extend(part.name.map(|name| (name, String::new())));
                    found[part.index].1 += &part.arguments;
                }
            }
            let found: Vec<_> = found.iter().map(|(name, arguments)| (&name[..], &arguments[..])).collect();
            assert_eq!((&text[..], &found[..]), (content, calls), "size {size}");
        }
    }

    #[test]
    fn hermes_calls_follow_content() {
        let reply = "Let me see.<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": [1, \"}\\\"</tool_call>\"]}}\n\
                     </tool_call>\n<tool_call>{\"name\": \"b\", \"arguments\": {} }</tool_call>";
        check(Hermes, reply, "Let me see.", &[("a", r#"{"x": [1, "}\"</tool_call>"]}"#), ("b", "{}")]);
    }

    #[test]
    fn keys_may_come_in_any_order_or_be_missing() {
        check(Hermes, r#"<tool_call>{"arguments": {"é": 1}, "name": "a"}"#, "", &[("a", r#"{"é": 1}"#)]);
        check(Hermes, r#"<tool_call>{"name": "a"}</tool_call>done"#, "done", &[("a", "{}")]);
        check(Llama3Json, r#"{"type": "function", "name": "a", "parameters": {}}"#, "", &[("a", "{}")]);
        check(Llama3Json, r#"{"name": "a", "parameters": {}, "id": 4}"#, "", &[("a", "{}")]);
    }

    #[test]
    fn llama_calls_are_bare_objects() {
        let reply = r#" {"name": "a", "parameters": {"x": 1}}; {"name": "b", "parameters": {}}"#;
        check(Llama3Json, reply, "", &[("a", r#"{"x": 1}"#), ("b", "{}")]);
    }

    #[test]
    fn what_is_not_a_call_stays_content() {
        for reply in ["a <tool", "<tool_call> oops", "<tool_call>{broken]", r#"<tool_call>{"na"#] {
            check(Hermes, reply, reply, &[]);
        }
        for reply in [r#"{"name": "Ada", "age": 36}"#, r#"Try {"name": "a", "parameters": {}}"#] {
            check(Llama3Json, reply, reply, &[]);
        }
    }

    #[test]
    fn arguments_stream_before_the_call_ends() {
        let (_, parts) =
            ToolCallSplitter::new(Hermes).push(r#"<tool_call>{"name": "a", "arguments": {"x"#, false);
        assert_eq!(parts, [CallPart { index: 0, name: Some("a".into()), arguments: r#"{"x"#.into() }]);
    }
}
