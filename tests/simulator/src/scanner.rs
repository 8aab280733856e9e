//! Reads the words, numbers and punctuation of PTX.

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    rest: &'a str,
    pub line: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    pub fn has_ended(&mut self) -> bool {
        self.skip_blanks();
        self.rest.is_empty()
    }

    pub fn is_at_number(&mut self) -> bool {
        self.is_at('-') || self.rest.starts_with(|first: char| first.is_ascii_digit())
    }

    /// An integer, or the bits of a float.
    pub fn number(&mut self) -> Result<u64> {
        let is_negative = self.eat('-');
        let word = self.word().trim_end_matches('U');
        let magnitude = match word.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => u64::from_str_radix(digits, 16),
            _ => word.parse(),
        };
        let magnitude = magnitude.with_context(|| format!("`{word}` is not a number"))?;
        Ok(if is_negative { magnitude.wrapping_neg() } else { magnitude })
    }

    pub fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(',') {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn word(&mut self) -> &'a str {
        self.skip_blanks();
        let (bytes, mut end) = (self.rest.as_bytes(), 0);
        loop {
            match bytes[end..] {
                [b':', b':', ..] => end += 2,
                [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => end += 1,
                _ => return self.advance(end),
            }
        }
    }

    pub fn is_at(&mut self, mark: char) -> bool {
        self.skip_blanks();
        self.rest.starts_with(mark)
    }

    pub fn eat(&mut self, mark: char) -> bool {
        self.is_at(mark) && !self.advance(1).is_empty()
    }

    pub fn expect(&mut self, mark: char) -> Result<()> {
        ensure!(self.eat(mark), "expected `{mark}`");
        Ok(())
    }

    fn skip_blanks(&mut self) {
        loop {
            self.advance(self.rest.len() - self.rest.trim_ascii_start().len());
            if !self.rest.starts_with("//") {
                return;
            }
            self.skip_past("\n");
        }
    }

    /// Passes a pair of braces and all that they hold.
    pub fn skip_braces(&mut self) -> Result<()> {
        self.expect('{')?;
        while !self.eat('}') {
            ensure!(!self.has_ended(), "a brace is not closed");
            if self.is_at('{') {
                self.skip_braces()?;
            } else {
                self.advance(self.rest.find(['{', '}', '\n']).unwrap_or(self.rest.len()));
            }
        }
        Ok(())
    }

    pub fn skip_past(&mut self, mark: &str) {
        self.advance(self.rest.find(mark).map_or(self.rest.len(), |at| at + mark.len()));
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let passed;
        (passed, self.rest) = self.rest.split_at(bytes);
        self.line += passed.bytes().filter(|&byte| byte == b'\n').count();
        passed
    }
}
