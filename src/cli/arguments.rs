//! Rewrites the other ways in which `vllm serve` takes its flags into the one that the parser knows.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

const ABBREVIATIONS: [(&str, &str); 4] = [
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-q", "--quantization"),
];

pub fn expand(arguments: impl Iterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut arguments: Vec<_> = arguments.collect();
    if arguments.get(1).is_none_or(|command| command != "serve") {
        return Ok(arguments);
    }
    let mut flags: Vec<_> = arguments.drain(2..).map(respell).collect();
    if let Some(path) = take(&mut flags, "--config") {
        let defaults = read_config(&path).with_context(|| format!("cannot read {}", path.display()))?;
        for (flag, values) in defaults {
            let opposite = flag.strip_prefix("--no-").map(|name| format!("--{name}"));
            if opposite.iter().chain([&flag]).all(|given| position(&flags, given).is_none()) {
                flags.push(flag.into());
                flags.extend(values);
            }
        }
    }
    let named_model = take(&mut flags, "--model");
    if flags.first().is_none_or(|first| first.as_encoded_bytes().starts_with(b"-")) {
        arguments.extend(named_model);
    }
    arguments.extend(flags);
    Ok(arguments)
}

/// Turns `-tp` and `--tensor_parallel_size` into `--tensor-parallel-size`.
fn respell(argument: OsString) -> OsString {
    let Some(text) = argument.to_str() else { return argument };
    let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    match ABBREVIATIONS.iter().find(|(short, _)| *short == flag) {
        Some((_, long)) => format!("{long}{value}").into(),
        None if flag.starts_with("--") => (flag.replace('_', "-") + value).into(),
        None => argument,
    }
}

fn position(flags: &[OsString], flag: &str) -> Option<usize> {
    flags.iter().position(|argument| argument.to_str().and_then(|text| text.split('=').next()) == Some(flag))
}

/// Removes a flag, and returns its value. One that has none stays, for the parser to report.
fn take(flags: &mut Vec<OsString>, flag: &str) -> Option<OsString> {
    let index = position(flags, flag)?;
    let (value, length) = match flags[index].to_str()?.split_once('=') {
        Some((_, value)) => (value.into(), 1),
        None => (flags.get(index + 1)?.clone(), 2),
    };
    flags.drain(index..index + length);
    Some(value)
}

/// The flags in a YAML file, each with its values.
fn read_config(path: &OsString) -> Result<Vec<(String, Vec<OsString>)>> {
    let documents = YamlLoader::load_from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
    let entries = documents.first().and_then(Yaml::as_hash).context("it must map flags to their values")?;
    let mut flags = Vec::new();
    for (key, value) in entries {
        let name = key.as_str().context("each key must be a flag's name")?.replace('_', "-");
        let text = |value: &Yaml| match value {
            Yaml::String(text) | Yaml::Real(text) => Ok(text.into()),
            Yaml::Integer(number) => Ok(number.to_string().into()),
            Yaml::Hash(_) => Ok(json(value).to_string().into()),
            _ => bail!("{name} must be a string, a number, a mapping, or a list of them"),
        };
        let (flag, values) = match value {
            // Of the switches that are on by default, this is the only one that can be turned off.
            Yaml::Boolean(false) if name == "enable-prefix-caching" => (format!("--no-{name}"), Vec::new()),
            Yaml::Boolean(false) | Yaml::Null => continue,
            Yaml::Boolean(true) => (format!("--{name}"), Vec::new()),
            Yaml::Array(items) => (format!("--{name}"), items.iter().map(text).collect::<Result<_>>()?),
            single => (format!("--{name}"), vec![text(single)?]),
        };
        flags.push((flag, values));
    }
    Ok(flags)
}

/// On the command line, a mapping is JSON.
fn json(value: &Yaml) -> Value {
    match value {
        Yaml::Hash(entries) => {
            entries.iter().map(|(key, value)| (key.as_str().unwrap_or_default(), json(value))).collect()
        }
        Yaml::Array(items) => items.iter().map(json).collect(),
        Yaml::String(text) => text.as_str().into(),
        Yaml::Real(_) => value.as_f64().into(),
        &Yaml::Integer(number) => number.into(),
        &Yaml::Boolean(truth) => truth.into(),
        Yaml::Null | Yaml::Alias(_) | Yaml::BadValue => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(line: &str) -> String {
        expand(line.split(' ').map(OsString::from)).unwrap().join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn other_spellings_are_respelled() {
        assert_eq!(
            expanded("ingot serve --max_model_len=8 -tp 1 --model=a_b"),
            "ingot serve a_b --max-model-len=8 --tensor-parallel-size 1"
        );
        assert_eq!(expanded("ingot generate m --prompt --a_b"), "ingot generate m --prompt --a_b");
    }

    #[test]
    fn a_mapping_in_the_config_file_becomes_json() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "speculative_config:\n  method: ngram\n  num_speculative_tokens: 4").unwrap();
        assert_eq!(
            expanded(&format!("ingot serve m --config {}", file.path().display())),
            r#"ingot serve m --speculative-config {"method":"ngram","num_speculative_tokens":4}"#
        );
    }

    #[test]
    fn the_command_line_beats_the_config_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let yaml = "\u{feff}model: m\r\nport: 1\nserved_model_name: [a, b]\nenforce-eager: true\nenable-prefix-caching: false";
        fs::write(&file, yaml).unwrap();
        let (config, rest) =
            (file.path().display(), "--served-model-name a b --enforce-eager --no-enable-prefix-caching");
        assert_eq!(
            expanded(&format!("ingot serve --config {config}")),
            format!("ingot serve m --port 1 {rest}")
        );
        assert_eq!(
            expanded(&format!("ingot serve n --port 2 --config {config}")),
            format!("ingot serve n --port 2 {rest}")
        );
        assert!(
            !expanded(&format!("ingot serve --enable-prefix-caching --config {config}")).contains("--no-")
        );
    }
}
