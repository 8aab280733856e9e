//! Turns the engine's events into text, and ends a completion at its stop string.

use std::sync::Arc;
use std::time::Instant;

use ingot_runtime::engine::{Update, Updates};
use ingot_runtime::request::{Event, Finish};
use ingot_runtime::step::Logprobs;
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;

use crate::SamplingParams;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::{Outcome, Timeline};
use crate::service::Service;
use crate::text::{Detokenizer, MarkerScanner};

/// What the model wrote for one choice or, in a stream, what one token added to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// The prompt's index times `n`, plus the choice's.
    pub index: usize,
    pub text: String,
    pub tokens: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// One for each of the prompt's tokens but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
    pub finish: Option<FinishReason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    EndOfSequence,
    StopToken(u32),
    StopString(String),
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

impl Usage {
    fn new(prompt_tokens: usize, completion_tokens: usize) -> Self {
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}

/// One request's completions, in progress. Dropping it cancels them.
pub struct Generation {
    service: Arc<Service>,
    updates: Updates,
    params: SamplingParams,
    prompts: Vec<Vec<u32>>,
    choices: Vec<Choice>,
    _budget: OwnedSemaphorePermit,
}

struct Choice {
    detokenizer: Detokenizer,
    stop_scanner: MarkerScanner,
    prompt_logprobs: Vec<Logprobs>,
    timeline: Timeline,
}

impl Generation {
    pub(crate) fn new(
        service: Arc<Service>,
        updates: Updates,
        params: SamplingParams,
        prompts: Vec<Vec<u32>>,
        budget: OwnedSemaphorePermit,
        arrived: Instant,
    ) -> Self {
        let choice = |prompt: &Vec<u32>| Choice {
            detokenizer: Detokenizer::default(),
            stop_scanner: MarkerScanner::default(),
            prompt_logprobs: Vec::new(),
            timeline: Timeline::new(arrived, prompt.len()),
        };
        let n = params.n.unwrap_or(1);
        let choices = prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, n)).map(choice).collect();
        Self { service, updates, params, prompts, choices, _budget: budget }
    }

    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// Which prompt a choice continues, and that prompt's tokens.
    pub fn prompt(&self, choice: usize) -> (usize, &[u32]) {
        let index = choice / self.params.n.unwrap_or(1);
        (index, &self.prompts[index])
    }

    pub fn usage(&self) -> Usage {
        let generated = self.choices.iter().map(|choice| choice.timeline.generated());
        Usage::new(self.prompts.iter().map(Vec::len).sum(), generated.sum())
    }

    pub(crate) fn choice_usage(&self, choice: usize) -> Usage {
        Usage::new(self.prompt(choice).1.len(), self.choices[choice].timeline.generated())
    }

    pub(crate) fn service(&self) -> &Service {
        &self.service
    }

    /// What the next token adds to its choice, or `None` when all have finished. Safe to use in `select!`.
    pub async fn next(&mut self) -> Result<Option<Completion>> {
        while let Some(Update { index, at, event }) = self.updates.next().await {
            let (choice, metrics) = (&mut self.choices[index], &self.service.metrics);
            match event {
                Event::Started { cached_tokens } => choice.timeline.start(at, cached_tokens, metrics),
                Event::PromptScored(logprobs) => choice.prompt_logprobs = logprobs,
                Event::Token { id, logprobs, finish } => {
                    return Ok(Some(self.read(index, at, id, logprobs, finish)));
                }
                Event::Unsatisfiable(ref reason) | Event::Failed(ref reason) => {
                    choice.timeline.finish(Outcome::Error, metrics);
                    // Routers retry a 500 on other replicas.
                    let is_ours = matches!(event, Event::Failed(_));
                    return Err(Error::new(
                        if is_ours { ErrorKind::Internal } else { ErrorKind::Invalid },
                        reason,
                    ));
                }
            }
        }
        Ok(None)
    }

    /// Waits for every choice, and returns them whole and in order.
    pub async fn finish(&mut self) -> Result<Vec<Completion>> {
        let mut wholes: Vec<_> =
            (0..self.choices()).map(|index| Completion { index, ..Default::default() }).collect();
        while let Some(part) = self.next().await? {
            let whole = &mut wholes[part.index];
            whole.text += &part.text;
            whole.tokens.extend(part.tokens);
            whole.logprobs.extend(part.logprobs);
            whole.prompt_logprobs.extend(part.prompt_logprobs);
            whole.finish = part.finish;
        }
        Ok(wholes)
    }

    fn read(
        &mut self,
        index: usize,
        at: Instant,
        id: u32,
        logprobs: Option<Logprobs>,
        finish: Option<Finish>,
    ) -> Completion {
        let (choice, service) = (&mut self.choices[index], &*self.service);
        let mut part = Completion {
            index,
            prompt_logprobs: std::mem::take(&mut choice.prompt_logprobs),
            ..Default::default()
        };
        if self.params.max_tokens == Some(0) {
            // Only the prompt was wanted, but the engine always draws a token.
            part.finish = Some(FinishReason::Length);
        } else {
            choice.timeline.add_token(at, &service.metrics);
            part.tokens.push(id);
            part.logprobs.extend(logprobs);
            (part.text, part.finish) = choice.add_text(id, finish, &self.params, service);
        }
        if let Some(reason) = &part.finish {
            let outcome = if *reason == FinishReason::Length { Outcome::Length } else { Outcome::Stop };
            choice.timeline.finish(outcome, &service.metrics);
            self.updates.cancel(index);
        }
        part
    }
}

impl Choice {
    fn add_text(
        &mut self,
        id: u32,
        finish: Option<Finish>,
        params: &SamplingParams,
        service: &Service,
    ) -> (String, Option<FinishReason>) {
        let tokenizer = &service.text.tokenizer;
        let is_hidden = (finish == Some(Finish::StopToken) && !params.include_stop_str_in_output)
            || (params.skip_special_tokens.unwrap_or(true) && tokenizer.is_special(id));
        let mut text = self.detokenizer.push(if is_hidden { &[] } else { tokenizer.bytes(id) });
        if finish.is_some() {
            text += &self.detokenizer.finish();
        }
        if !params.stop.is_empty() && self.timeline.generated() > params.min_tokens {
            let stop;
            (text, stop) = self.stop_scanner.push(&text, &params.stop);
            if let Some(stop) = stop {
                text += if params.include_stop_str_in_output { stop } else { "" };
                return (text, Some(FinishReason::StopString(stop.to_owned())));
            }
        }
        let reason = match finish {
            None => return (text, None),
            Some(Finish::Length) => FinishReason::Length,
            Some(Finish::StopToken) if service.text.eos.contains(&id) => FinishReason::EndOfSequence,
            Some(Finish::StopToken) => FinishReason::StopToken(id),
        };
        (text + &self.stop_scanner.take_held(), Some(reason))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let metrics = &self.service.metrics;
        self.choices.iter_mut().for_each(|choice| choice.timeline.finish(Outcome::Abort, metrics));
    }
}
