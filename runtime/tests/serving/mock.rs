//! A model whose every output depends on every cached token, so that any wrong page changes its answer.

use std::collections::{HashSet, VecDeque};

use anyhow::Result;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, Phase};
use ingot_runtime::request::Request;
use ingot_runtime::step::{Capacity, Executor, Logprobs, Sample, Step, Token};

pub const VOCABULARY: u32 = 100;

pub fn capacity(pages: usize) -> Capacity {
    let buckets = [Bucket::mixed(96, 8), Bucket::decode(8), Bucket::mixed(16, 8), Bucket::decode(2)];
    Capacity { buckets: buckets.to_vec(), pages, context: 1 << 14, vocabulary: VOCABULARY as usize }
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

fn next_token(sum: u64) -> u32 {
    (sum >> 32) as u32 % VOCABULARY
}

fn logprob(sum: u64, token: u32) -> f32 {
    -((entry(sum, token) >> 48) as f32)
}

/// The tokens and the prompt's logprobs that a request must get, worked out with no cache.
pub fn expected(request: &Request) -> (Vec<u32>, Vec<f32>) {
    let (mut sum, mut scores, mut tokens) = (0u64, Vec::new(), Vec::new());
    for (position, &token) in request.prompt.iter().enumerate() {
        scores.extend((position > 0 && request.prompt_logprobs.is_some()).then(|| logprob(sum, token)));
        sum = sum.wrapping_add(entry(sum, token));
    }
    while tokens.len() < request.max_tokens
        && tokens.last().is_none_or(|last| !request.stop_tokens.contains(last))
    {
        tokens.push(next_token(sum));
        sum = sum.wrapping_add(entry(sum, next_token(sum)));
    }
    (tokens, scores)
}

pub struct Mock {
    capacity: Capacity,
    cache: Vec<[u64; PAGE_TOKENS]>,
    previous: Vec<Sample>,
    unfinished: VecDeque<Vec<Sample>>,
}

impl Mock {
    pub fn new(pages: usize) -> Self {
        let cache = vec![[u64::MAX; PAGE_TOKENS]; pages];
        Self { capacity: capacity(pages), cache, previous: Vec::new(), unfinished: VecDeque::new() }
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
        let mut sums = Vec::new();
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
                sums.push(sum);
            }
        }
        let samples = step.outputs.iter().map(|output| {
            let first_allowed = output.mask.map(|start| step.masks[start].trailing_zeros());
            let token = output.forced.or(first_allowed).unwrap_or(next_token(sums[output.row]));
            let logprobs =
                |_| Logprobs { chosen: logprob(sums[output.row], token), rank: 1, top: Vec::new() };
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
