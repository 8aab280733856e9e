//! Respells a GBNF grammar, which vLLM's users write, in the Lark that llguidance reads.

use std::fmt::Write;

use super::spec::escaped;

pub fn is_gbnf(grammar: &str) -> bool {
    grammar.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root"))
}

/// Whatever is malformed passes through, for Lark's parser to report.
pub fn to_lark(gbnf: &str) -> String {
    let (mut lark, mut rest) = (format!("start: {}", rule_name("root")), gbnf);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => delimited(rest, '"'),
            '[' => delimited(rest, ']'),
            '{' => delimited(rest, '}'),
            '#' => rest.find('\n').unwrap_or(rest.len()),
            _ if is_in_name(first) => rest.find(|letter| !is_in_name(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        match first {
            '#' => {}
            '"' => lark += &string(token),
            '[' => write!(lark, "/{}/", character_class(token)).unwrap_or_default(),
            '.' => lark += "/(?s:.)/",
            _ if is_in_name(first) => match after.trim_start().strip_prefix("::=") {
                Some(body) => {
                    write!(lark, "\n{}:", rule_name(token)).ok();
                    rest = body;
                }
                None => lark += &rule_name(token),
            },
            // A rule may span lines in GBNF, but not in Lark.
            _ if first.is_whitespace() => lark.push(' '),
            _ => lark += token,
        }
    }
    lark
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_')
}

/// Lark reads capitals as terminals, so each is spelled out.
fn rule_name(name: &str) -> String {
    let letters = name.chars().map(|letter| match letter {
        'a'..='z' | '0'..='9' => letter.to_string(),
        _ => format!("_{:x}", letter as u32),
    });
    format!("rule_{}", letters.collect::<String>())
}

/// The length of the token that `text` starts with, which runs to an unescaped `end`.
fn delimited(text: &str, end: char) -> usize {
    let mut escaped = false;
    let last = text.char_indices().skip(1).find(|&(_, letter)| {
        let is_end = letter == end && !escaped;
        escaped = letter == '\\' && !escaped;
        is_end
    });
    last.map_or(text.len(), |(index, _)| index + 1)
}

/// Splits a literal into its letters, each with its backslash if it has one.
fn letters(mut literal: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let count = match literal.as_bytes() {
            [] => return None,
            [b'\\', b'x', ..] => 4,
            [b'\\', b'u', ..] => 6,
            [b'\\', b'U', ..] => 10,
            [b'\\', ..] => 2,
            _ => 1,
        };
        let letter;
        (letter, literal) = literal.split_at(literal.chars().take(count).map(char::len_utf8).sum());
        Some(letter)
    })
}

/// Lark's strings have fewer escapes, and hold no control characters.
fn string(literal: &str) -> String {
    let respell = |letter: &str| {
        let plain = match letter {
            r"\[" | r"\]" => letter.chars().last()?,
            _ if letter.starts_with(char::is_control) => letter.chars().next()?,
            _ => char::from_u32(u32::from_str_radix(letter.strip_prefix(r"\U")?, 16).ok()?)?,
        };
        Some(escaped(plain))
    };
    letters(literal).map(|letter| respell(letter).unwrap_or_else(|| letter.to_owned())).collect()
}

/// Escapes what is plain in GBNF's classes but special in a Lark regex.
fn character_class(class: &str) -> String {
    let (opening, members) = class.split_at(if class.starts_with("[^") { 2 } else { 1 });
    let member = |letter: &str| match letter {
        "/" | "[" | "&" | "~" | "-" => format!("\\{letter}"),
        _ => letter.to_owned(),
    };
    let (mut regex, members) = (opening.to_owned(), Vec::from_iter(letters(members)));
    let mut rest = &members[..];
    loop {
        rest = match rest {
            [first, "-", last, rest @ ..] if *last != "]" => {
                write!(regex, "{}-{}", member(first), member(last)).ok();
                rest
            }
            [single, rest @ ..] => {
                regex += &member(single);
                rest
            }
            [] => return regex,
        };
    }
}
