//! The flags of `vllm serve` that Ingot has no use for. One that would change the answers is refused.

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};

#[derive(Clone, Copy)]
enum Rule {
    /// Ingot always does this.
    AlwaysOn,
    IgnoredSwitch,
    IgnoredValue,
    RefusedSwitch,
    /// Any value but these is refused.
    Only(&'static [&'static str]),
}

const RULES: &[(&str, Rule)] = &[
    ("enable-prefix-caching", Rule::AlwaysOn),
    ("enable-chunked-prefill", Rule::AlwaysOn),
    ("async-scheduling", Rule::AlwaysOn),
    ("no-enable-chunked-prefill", Rule::IgnoredSwitch),
    ("no-async-scheduling", Rule::IgnoredSwitch),
    ("trust-remote-code", Rule::IgnoredSwitch),
    ("disable-custom-all-reduce", Rule::IgnoredSwitch),
    ("disable-log-requests", Rule::IgnoredSwitch),
    ("enable-log-requests", Rule::IgnoredSwitch),
    ("no-enable-log-requests", Rule::IgnoredSwitch),
    ("disable-uvicorn-access-log", Rule::IgnoredSwitch),
    ("uvicorn-log-level", Rule::IgnoredValue),
    ("max-log-len", Rule::IgnoredValue),
    ("block-size", Rule::IgnoredValue),
    ("swap-space", Rule::IgnoredValue),
    ("compilation-config", Rule::IgnoredValue),
    ("max-cudagraph-capture-size", Rule::IgnoredValue),
    ("attention-backend", Rule::IgnoredValue),
    ("distributed-executor-backend", Rule::IgnoredValue),
    ("guided-decoding-backend", Rule::IgnoredValue),
    ("api-server-count", Rule::IgnoredValue),
    ("enable-lora", Rule::RefusedSwitch),
    ("calculate-kv-scales", Rule::RefusedSwitch),
    ("pipeline-parallel-size", Rule::Only(&["1"])),
    ("data-parallel-size", Rule::Only(&["1"])),
    ("tokenizer-mode", Rule::Only(&["auto", "hf"])),
    ("hf-overrides", Rule::Only(&[])),
    ("override-generation-config", Rule::Only(&[])),
    ("ssl-certfile", Rule::Only(&[])),
    ("ssl-keyfile", Rule::Only(&[])),
];

/// Holds them all, hidden from `--help`.
pub struct VllmFlags(ArgMatches);

impl VllmFlags {
    pub fn check(&self) -> Result<()> {
        for &(name, rule) in RULES {
            let Some(value) = self.0.get_one::<String>(name) else { continue };
            match rule {
                Rule::AlwaysOn => {}
                Rule::IgnoredSwitch | Rule::IgnoredValue => tracing::info!("--{name} has no effect in Ingot"),
                Rule::RefusedSwitch => anyhow::bail!("--{name} is not supported"),
                Rule::Only(values) => {
                    ensure!(values.contains(&value.as_str()), "--{name} {value} is not supported")
                }
            }
        }
        Ok(())
    }
}

impl clap::Args for VllmFlags {
    fn augment_args(command: Command) -> Command {
        command.args(RULES.iter().map(|&(name, rule)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Set);
            match rule {
                Rule::IgnoredValue | Rule::Only(_) => flag,
                _ => flag.num_args(0).default_missing_value(""),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for VllmFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}
