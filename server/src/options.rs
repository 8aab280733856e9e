//! The settings of a [`Service`](crate::Service), spelled as vLLM's flags.

use std::path::PathBuf;

use clap::{Args, Command, FromArgMatches, ValueEnum};
use ingot_runtime::step::MAX_TOP_LOGPROBS;

/// How a model's text is read and written, and how its requests are queued.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Requests")]
pub struct ServiceOptions {
    /// The names that requests may use; replies carry the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub served_model_name: Vec<String>,

    /// The Hub id or folder of the tokenizer and chat template [default: MODEL]
    #[arg(long, value_name = "MODEL")]
    pub tokenizer: Option<String>,

    /// A Jinja chat template, or a file that holds one, to use in place of the model's
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,

    /// Where sampling defaults come from: `auto` for the model, `vllm` for the API's own, or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: PathBuf,

    /// Let the model choose whether to call a tool
    #[arg(long, requires = "tool_call_parser")]
    pub enable_auto_tool_choice: bool,

    /// How the model writes tool calls
    #[arg(long, value_name = "FORMAT")]
    pub tool_call_parser: Option<ToolFormat>,

    /// Return the model's reasoning apart from its answer
    #[arg(long, value_name = "FORMAT")]
    pub reasoning_parser: Option<ReasoningFormat>,

    /// The most alternatives that a request may ask logprobs for
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=MAX_TOP_LOGPROBS as i64))]
    pub max_logprobs: u8,

    /// Seeds the requests that bring no seed of their own [default: random]
    #[arg(long)]
    pub seed: Option<u64>,

    /// The order in which requests are served
    #[arg(long, value_name = "POLICY", default_value = "fcfs")]
    pub scheduling_policy: SchedulingPolicy,

    /// The most sequences that may wait beside a full batch
    #[arg(long, value_name = "N", default_value_t = 16384)]
    pub max_num_queued_reqs: usize,

    /// Never reuse the KV cache of an earlier prompt
    #[arg(long)]
    pub no_enable_prefix_caching: bool,
}

impl Default for ServiceOptions {
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("ingot")).get_matches_from(["ingot"]);
        Self::from_arg_matches(&no_flags).expect("every flag has a default")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ToolFormat {
    /// JSON between <tool_call> tags, as Hermes and Qwen write it
    Hermes,
    /// A reply that is JSON from its start
    #[value(name = "llama3_json")]
    Llama3Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ReasoningFormat {
    /// Between <think> tags. Also spelled `deepseek_r1`
    #[value(alias = "deepseek_r1")]
    Qwen3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SchedulingPolicy {
    /// By arrival
    Fcfs,
    /// By each request's `priority`, the lowest first, and then by arrival
    Priority,
}
