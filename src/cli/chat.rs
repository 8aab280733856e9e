//! `ingot chat`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use ingot::server::{Error, ErrorKind};
use ingot::{Conversation, Message};

use super::flags::{LlmFlags, SamplingFlags};
use super::generate::print_as_written;

#[derive(clap::Args)]
pub struct Args {
    /// A system message to begin with
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    llm: LlmFlags,
}

pub fn run(args: Args) -> Result<()> {
    let llm = args.llm.load()?;
    let opening = Vec::from_iter(args.system_prompt.map(|text| Message::new("system", &text)));
    let mut messages = opening.clone();
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!("Each line is a message. /clear starts afresh, and Ctrl-D leaves.");
    }
    loop {
        if interactive {
            eprint!("> ");
        }
        let Some(line) = io::stdin().lines().next().transpose()? else { return Ok(()) };
        match line.trim() {
            "" => {}
            "/clear" => messages.clone_from(&opening),
            text => {
                messages.push(Message::new("user", text));
                match print_as_written(
                    &llm,
                    Conversation::new(messages.clone()).into(),
                    args.sampling.params(),
                ) {
                    Ok((reply, _)) => messages.push(Message::new("assistant", &reply)),
                    // Such as a full context, after which the user can clear it and go on.
                    Err(error) if interactive && error.downcast_ref().is_some_and(is_refusal) => {
                        eprintln!("error: {error}");
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn is_refusal(error: &Error) -> bool {
    error.kind == ErrorKind::Invalid
}
