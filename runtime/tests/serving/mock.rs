//! A model whose every output depends on every cached token, so that any wrong page changes its answer.

use std::collections::{HashSet, VecDeque};

use anyhow::Result;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, Phase};
use ingot_runtime::request::Request;
use ingot_runtime::speculation::{Costs, HostSpeculator, Method, Speculation};
use ingot_runtime::step::{Capacity, Executor, Logprobs, Sample, Step, Token, draw_key};

pub const VOCABULARY: u32 = 100;

pub fn capacity(pages: usize) -> Capacity {
    let buckets = [Bucket::mixed(96, 8), Bucket::decode(8), Bucket::mixed(16, 8), Bucket::decode(2)];
    Capacity {
        buckets: buckets.to_vec(),
        pages,
        context: 1 << 14,
        vocabulary: VOCABULARY as usize,
        longest_short: None,
    }
}

pub fn request(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Request {
    Request {
        prompt: prompt.into_iter().map(|token| token % VOCABULARY).collect(),
        max_tokens,
        ..Request::default()
    }
}

/// What the cache holds for a token, given the sum of all that it holds before it.
fn entry(before: u64, token: u32) -> u64 {
    (before ^ (before >> 29) ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// How a model picks a token, from the one before it and a hash of the draw's key and the whole cache.
#[derive(Clone, Copy)]
pub struct Habit(fn(u32, u32) -> u32);

impl Habit {
    pub const RANDOM: Self = Self(|_, hash| hash % VOCABULARY);
    /// Mostly counts on, as many of the tests' prompts do.
    pub const COUNTING: Self = Self(|last, hash| if hash % 7 == 0 { hash } else { last + 1 } % VOCABULARY);
    /// The same, except where that [`is_hard`].
    pub const MISCOUNTING: Self = Self(|last, hash| {
        let token = Self::COUNTING.0(last, hash);
        token + u32::from(is_hard(token))
    });

    fn next_token(self, last: u32, sum: u64, key: u64) -> u32 {
        self.0(last, ((sum ^ key) >> 32) as u32)
    }
}

pub fn is_hard(token: u32) -> bool {
    token.is_multiple_of(6)
}

/// A counting model that drafts with a model of this habit, or else by lookup.
pub fn speculator(pages: usize, draft: Option<Habit>, costs: Costs) -> HostSpeculator {
    let method = if draft.is_some() { Method::Model(capacity(pages)) } else { Method::Lookup(1..=3) };
    let mock = |habit| Box::new(Mock::with_habit(pages, habit)) as Box<dyn Executor>;
    HostSpeculator::new(mock(Habit::COUNTING), draft.map(mock), Speculation { method, most_drafts: 4, costs })
}

fn logprob(sum: u64, token: u32) -> f32 {
    -((entry(sum, token) >> 48) as f32)
}

/// The tokens and the logprobs that a request must get, worked out with no cache.
pub fn expected(request: &Request) -> (Vec<u32>, Vec<f32>) {
    expected_of(Habit::RANDOM, request)
}

pub fn expected_of(habit: Habit, request: &Request) -> (Vec<u32>, Vec<f32>) {
    let (mut sum, mut scores, mut tokens) = (0u64, Vec::new(), Vec::new());
    for (position, &token) in request.prompt.iter().enumerate() {
        scores.extend((position > 0 && request.prompt_logprobs.is_some()).then(|| logprob(sum, token)));
        sum = sum.wrapping_add(entry(sum, token));
    }
    while tokens.len() < request.max_tokens
        && tokens.last().is_none_or(|last| !request.stop_tokens.contains(last))
    {
        let last = *tokens.last().or(request.prompt.last()).unwrap();
        let token =
            habit.next_token(last, sum, draw_key(request.draw.key, request.prompt.len() + tokens.len()));
        tokens.push(token);
        scores.extend(request.logprobs.map(|_| logprob(sum, token)));
        sum = sum.wrapping_add(entry(sum, token));
    }
    (tokens, scores)
}

pub struct Mock {
    capacity: Capacity,
    habit: Habit,
    cache: Vec<[u64; PAGE_TOKENS]>,
    previous: Vec<Sample>,
    unfinished: VecDeque<Vec<Sample>>,
}

impl Mock {
    pub fn new(pages: usize) -> Self {
        Self::with_habit(pages, Habit::RANDOM)
    }

    pub fn with_habit(pages: usize, habit: Habit) -> Self {
        let cache = vec![[u64::MAX; PAGE_TOKENS]; pages];
        Self { capacity: capacity(pages), habit, cache, previous: Vec::new(), unfinished: VecDeque::new() }
    }

    fn check(&self, step: &Step) {
        assert!(self.unfinished.len() < 2);
        let bucket = self.capacity.buckets[step.bucket];
        assert!(
            step.tokens.len() <= bucket.tokens && step.chunks.len().max(step.outputs.len()) <= bucket.outputs
        );
        assert!(step.outputs.is_sorted_by(|a, b| a.row < b.row));
        let is_decode = step.chunks.len() == step.tokens.len() && step.outputs.len() == step.tokens.len();
        assert_eq!(bucket.phase == Phase::Decode, is_decode);

        let written = |chunk: &ingot_runtime::step::Chunk| {
            &step.pages[chunk.pages.clone()][chunk.position / PAGE_TOKENS..]
        };
        let written: HashSet<_> = step.chunks.iter().flat_map(written).collect();
        let uses = step.pages.iter().filter(|page| written.contains(page)).count();
        assert_eq!(uses, written.len(), "one sequence uses a page that another writes in the same step");
    }
}

impl Executor for Mock {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.check(step);
        let mut rows = Vec::new();
        for chunk in &step.chunks {
            let pages = &step.pages[chunk.pages.clone()];
            assert_eq!(pages.len(), (chunk.position + chunk.rows.len()).div_ceil(PAGE_TOKENS));
            let cached = pages.iter().flat_map(|&page| &self.cache[page as usize]).take(chunk.position);
            let mut sum = cached.fold(0, |sum: u64, &entry| sum.wrapping_add(entry));
            for (&token, position) in step.tokens[chunk.rows.clone()].iter().zip(chunk.position..) {
                let token = match token {
                    Token::Known(token) => token,
                    Token::Sampled { output } => self.previous[output as usize].token.unwrap(),
                };
                self.cache[pages[position / PAGE_TOKENS] as usize][position % PAGE_TOKENS] =
                    entry(sum, token);
                sum = sum.wrapping_add(entry(sum, token));
                rows.push((token, sum));
            }
        }
        let samples = step.outputs.iter().map(|output| {
            let (last, sum) = rows[output.row];
            let first_allowed = output.mask.map(|start| step.masks[start].trailing_zeros());
            let token =
                output.forced.or(first_allowed).unwrap_or(self.habit.next_token(last, sum, output.draw.key));
            let logprobs = |_| Logprobs { chosen: logprob(sum, token), rank: 1, top: Vec::new() };
            Sample { token: Some(token), logprobs: output.logprobs.map(logprobs) }
        });
        self.previous = samples.collect();
        self.unfinished.push_back(self.previous.clone());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        Ok(self.unfinished.pop_front().unwrap())
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        anyhow::bail!("the mock has no logits")
    }
}
