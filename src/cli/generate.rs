//! `ingot generate`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::ArgGroup;
use ingot::{Conversation, Llm, Message, Prompt, SamplingParams};

use super::batch::Batch;
use super::flags::{LlmFlags, SamplingFlags};

/// A plain prompt may never lead to an end-of-sequence token.
const DEFAULT_MAX_TOKENS: usize = 256;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub struct Args {
    /// The texts to complete, as one batch
    #[arg(long, value_name = "TEXT", num_args = 1.., group = "input")]
    prompt: Vec<String>,
    /// Treat each prompt as a user's message
    #[arg(long)]
    chat: bool,
    /// A file with one API request on each line; each gets a line of JSON in reply
    #[arg(long, value_name = "FILE.jsonl", group = "input", conflicts_with_all = ["chat", "SamplingFlags"])]
    requests: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    llm: LlmFlags,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(path) = &args.requests {
        return Batch::open(path)?.run(args.llm.load()?.service());
    }
    let (llm, mut params) = (args.llm.load()?, args.sampling.params());
    let prompts = args.prompt.into_iter().map(|text| match args.chat {
        true => Conversation::new(vec![Message::new("user", &text)]).into(),
        false => Prompt::Text(text),
    });
    if !args.chat {
        params.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.min(llm.service().context() / 2));
    }

    let start = Instant::now();
    let tokens = match <[Prompt; 1]>::try_from(prompts.collect::<Vec<_>>()) {
        Ok([prompt]) => print_as_written(&llm, prompt, params)?.1,
        Err(prompts) => {
            let completions = llm.generate(prompts, &params)?;
            let texts: Vec<_> = completions.iter().map(|completion| completion.text.as_str()).collect();
            writeln!(io::stdout(), "{}", texts.join("\n---\n"))?;
            completions.iter().map(|completion| completion.tokens.len()).sum()
        }
    };
    let seconds = start.elapsed().as_secs_f64();
    tracing::info!("generated {tokens} tokens in {seconds:.2} s, {:.1} a second", tokens as f64 / seconds);
    Ok(())
}

/// Returns the text, and how many tokens it has.
pub fn print_as_written(llm: &Llm, prompt: Prompt, params: SamplingParams) -> Result<(String, usize)> {
    let (mut text, mut tokens, mut out) = (String::new(), 0, io::stdout());
    for part in llm.stream(prompt, params)? {
        let part = part?;
        write!(out, "{}", part.text)?;
        out.flush()?;
        text += &part.text;
        tokens += part.tokens.len();
    }
    writeln!(out)?;
    Ok((text, tokens))
}
