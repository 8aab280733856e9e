//! The `tojson` filter as transformers defines it: Python's `json.dumps`, which models saw in training.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, ensure_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;

    let value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let mut out = String::new();
    Style { indent, item_separator, key_separator, sort_keys, ensure_ascii }.write(&value, 0, &mut out);
    Ok(out)
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                self.write_items(['[', ']'], items.iter().map(|item| (None, item)).collect(), depth, out)
            }
            Value::Object(entries) => {
                let mut items: Vec<_> =
                    entries.iter().map(|(key, item)| (Some(key.as_str()), item)).collect();
                if self.sort_keys {
                    items.sort_by_key(|&(key, _)| key);
                }
                self.write_items(['{', '}'], items, depth, out);
            }
            scalar => self.write_scalar(scalar, out),
        }
    }

    fn write_items(
        &self,
        brackets: [char; 2],
        items: Vec<(Option<&str>, &Value)>,
        depth: usize,
        out: &mut String,
    ) {
        out.push(brackets[0]);
        for (index, &(key, item)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.item_separator);
            }
            self.break_line(depth + 1, out);
            if let Some(key) = key {
                self.write_scalar(&key.into(), out);
                out.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, out);
        }
        if !items.is_empty() {
            self.break_line(depth, out);
        }
        out.push(brackets[1]);
    }

    fn break_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn write_scalar(&self, scalar: &Value, out: &mut String) {
        for letter in scalar.to_string().chars() {
            if letter.is_ascii() || !self.ensure_ascii {
                out.push(letter);
            } else {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    write!(out, "\\u{unit:04x}").ok();
                }
            }
        }
    }
}
