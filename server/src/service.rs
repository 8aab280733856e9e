//! A running model that takes prompts and gives text. The HTTP routes and the library both go through it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ingot_runtime::engine::{Engine, EngineOptions, SubmitError};
use ingot_runtime::request::Request;
use ingot_runtime::step::{Draw, Executor};
use tokio::sync::Semaphore;

use crate::conversation::Conversation;
use crate::error::{Error, ErrorKind, Result, require};
use crate::grammar::Grammars;
use crate::metrics::Metrics;
use crate::text::{ModelText, Thinking};
use crate::{Generation, Prompt, SamplingParams, SchedulingPolicy, ServiceOptions, limits};

const STEP_TIMEOUT: Duration = Duration::from_secs(600);

/// No real text has longer tokens on average, so one far past the context is refused without tokenizing it.
const MAX_BYTES_PER_TOKEN: usize = 256;

pub struct Service {
    pub(crate) engine: Engine,
    pub(crate) text: ModelText,
    pub(crate) metrics: Arc<Metrics>,
    /// It has at least one served name.
    pub(crate) options: ServiceOptions,
    /// The model as the user named it.
    pub(crate) model: String,
    grammars: Grammars,
    /// The queue counts sequences. This bounds their size as well.
    token_budget: Arc<Semaphore>,
    seeds: Mutex<fastrand::Rng>,
}

impl Service {
    pub fn start(
        model: &str,
        executor: Box<dyn Executor>,
        mut text: ModelText,
        mut options: ServiceOptions,
    ) -> anyhow::Result<Arc<Self>> {
        let capacity = executor.capacity().clone();
        if capacity.longest_sequence() < capacity.context {
            tracing::warn!(
                "the KV cache holds only {} tokens, so the context is cut to that from {}",
                capacity.longest_sequence(),
                capacity.context
            );
        }
        if options.served_model_name.is_empty() {
            options.served_model_name.push(model.to_owned());
        }
        text.eos.retain(|&id| (id as usize) < capacity.vocabulary);

        let prefix_caching = !options.no_enable_prefix_caching;
        let metrics =
            Arc::new(Metrics::new(&options.served_model_name[0], executor.as_ref(), prefix_caching)?);
        let engine_options = EngineOptions {
            prefix_caching,
            max_queued: options.max_num_queued_reqs,
            step_timeout: STEP_TIMEOUT,
        };
        Ok(Arc::new(Self {
            engine: Engine::start(executor, engine_options, metrics.clone())?,
            grammars: Grammars::new(text.tokenizer.clone(), text.eos.clone(), capacity.vocabulary),
            seeds: Mutex::new(options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            token_budget: Arc::new(Semaphore::new(limits::QUEUED_TOKENS)),
            model: model.to_owned(),
            text,
            metrics,
            options,
        }))
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// The most tokens that a prompt and its completion may have together.
    pub fn context(&self) -> usize {
        self.engine.capacity().longest_sequence()
    }

    /// How many sequences may be unfinished at once.
    pub fn seats(&self) -> usize {
        self.engine.seats()
    }

    /// Queues `n` completions of a prompt. It tokenizes and compiles grammars on the caller's thread.
    pub fn generate(self: &Arc<Self>, prompt: Prompt, params: SamplingParams) -> Result<Generation> {
        let arrived = Instant::now();
        let (tokens, thinking) = match prompt {
            Prompt::Tokens(tokens) => (tokens, Thinking::Over),
            Prompt::Text(text) => (self.encode_prompt(&text, true, &params)?, Thinking::Over),
            Prompt::Chat(conversation) => self.encode_chat(&conversation, &params)?,
        };
        self.submit(vec![tokens], params, thinking, arrived)
    }

    pub(crate) fn encode_prompt(
        &self,
        text: &str,
        add_special_tokens: bool,
        params: &SamplingParams,
    ) -> Result<Vec<u32>> {
        if text.len() / MAX_BYTES_PER_TOKEN > self.context() && params.truncate_prompt_tokens.is_none() {
            return Err(self.too_long(&format!("the prompt has {} bytes", text.len())));
        }
        self.text.tokenizer.encode(text, add_special_tokens)
    }

    pub(crate) fn encode_chat(
        &self,
        conversation: &Conversation,
        params: &SamplingParams,
    ) -> Result<(Vec<u32>, Thinking)> {
        let text = conversation.render(&self.text)?;
        let thinking = self.options.reasoning_parser.map_or(Thinking::Over, |_| Thinking::after(&text));
        Ok((self.encode_prompt(&text, conversation.add_special_tokens, params)?, thinking))
    }

    pub(crate) fn submit(
        self: &Arc<Self>,
        mut prompts: Vec<Vec<u32>>,
        params: SamplingParams,
        thinking: Thinking,
        arrived: Instant,
    ) -> Result<Generation> {
        let max_tokens: Vec<_> =
            prompts.iter_mut().map(|prompt| self.fit(prompt, &params)).collect::<Result<_>>()?;
        let prompt_tokens = self.check_size(&prompts, &max_tokens, &params)?;
        let budget = self.token_budget.clone().try_acquire_many_owned(prompt_tokens as u32);
        let budget = budget.map_err(|_| SubmitError::QueueFull)?;
        let by_priority = self.options.scheduling_policy == SchedulingPolicy::Priority;
        require!(by_priority || params.priority == 0, "priority", "needs --scheduling-policy priority");

        let mut common = params.to_request(&self.text)?;
        common.grammar =
            params.format.as_ref().map(|format| self.grammars.compile(format, thinking)).transpose()?;
        let mut requests = Vec::new();
        for (prompt, max_tokens) in prompts.iter().zip(max_tokens) {
            let seed = params.seed.map_or_else(|| self.random_seed(), i64::cast_unsigned);
            let mut choice_seeds = fastrand::Rng::with_seed(seed);
            requests.extend((0..params.n.unwrap_or(1)).map(|_| Request {
                prompt: prompt.clone(),
                max_tokens: max_tokens.max(1),
                draw: Draw { key: choice_seeds.u64(..), ..common.draw },
                ..common.clone()
            }));
        }
        let updates = self.engine.submit(requests)?;
        Ok(Generation::new(self.clone(), updates, params, prompts, budget, arrived))
    }

    fn random_seed(&self) -> u64 {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner).u64(..)
    }

    /// Truncates the prompt if that was asked for, and returns how many tokens may follow it.
    fn fit(&self, prompt: &mut Vec<u32>, params: &SamplingParams) -> Result<usize> {
        let at_least = params.max_tokens.unwrap_or(1);
        if let Some(keep) = params.truncate_prompt_tokens {
            require!(keep == -1 || keep > 0, "truncate_prompt_tokens", "must be positive or -1, not {keep}");
            let keep = usize::try_from(keep).unwrap_or(self.context().saturating_sub(at_least).max(1));
            prompt.drain(..prompt.len().saturating_sub(keep));
        }
        if prompt.len().saturating_add(at_least) > self.context() {
            return Err(self
                .too_long(&format!("the prompt has {} and the completion needs {at_least}", prompt.len())));
        }
        let room = self.context() - prompt.len();
        let max_tokens =
            params.max_tokens.or(self.text.defaults.max_new_tokens).map_or(room, |most| most.min(room));
        require!(
            params.min_tokens <= max_tokens,
            "min_tokens",
            "exceeds the {max_tokens} that may be generated"
        );
        Ok(max_tokens)
    }

    fn too_long(&self, detail: &str) -> Error {
        let message =
            format!("this model's maximum context length is {} tokens, but {detail}", self.context());
        Error::new(ErrorKind::Invalid, message).about("prompt")
    }

    /// Bounds what the request's sizes multiply to, and returns how many prompt tokens all its choices have.
    fn check_size(
        &self,
        prompts: &[Vec<u32>],
        max_tokens: &[usize],
        params: &SamplingParams,
    ) -> Result<usize> {
        use limits::{ALLOWED_TOKENS, CHOICES, LOGPROBS, PROMPT_TOKENS};

        let n = params.n.unwrap_or(1);
        require!(!prompts.is_empty(), "prompt", "is empty");
        let choices = n.saturating_mul(prompts.len());
        let most = CHOICES.min(self.seats());
        require!((1..=most).contains(&choices), "n", "times the number of prompts must be from 1 to {most}");
        let prompt_tokens = n * prompts.iter().map(Vec::len).sum::<usize>();
        require!(prompt_tokens <= PROMPT_TOKENS, "prompt", "tokens times n may be at most {PROMPT_TOKENS}");
        let allowed = choices * params.allowed_token_ids.as_ref().map_or(0, Vec::len);
        require!(
            allowed <= ALLOWED_TOKENS,
            "allowed_token_ids",
            "times the choices may be at most {ALLOWED_TOKENS}"
        );

        let most = usize::from(self.options.max_logprobs);
        let generated = n * max_tokens.iter().sum::<usize>();
        for (param, alternatives, positions) in [
            ("logprobs", params.logprobs, generated),
            ("prompt_logprobs", params.prompt_logprobs, prompt_tokens),
        ] {
            let Some(alternatives) = alternatives else { continue };
            require!(alternatives <= most, param, "may be at most {most}, not {alternatives}");
            // The context already bounds a single choice.
            let fits = choices == 1 || positions * (alternatives + 1) <= LOGPROBS;
            require!(fits, param, "over all choices and positions may number at most {LOGPROBS}");
        }
        Ok(prompt_tokens)
    }
}
