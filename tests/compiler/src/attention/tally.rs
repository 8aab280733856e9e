//! A model whose attention tallies tokens, so that a row's result is cheap to work out at any context.
//!
//! A token's key and value in a cached head are zero but for one column, which stands for that token. So a column of
//! the result is its token's share of the softmax. Scores are small integers in base 2, which makes every probability
//! exact, even in FP8. Only the result is rounded, so each column is held to that, and one page in 2,048 shows.

use std::f32::consts::LN_2;

use fastrand::Rng;
use ingot_ir::interpret::Matrix;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{DType, Module, Tracer, Type};
use ingot_models::Weights;

/// The head size, and the number of tokens.
pub const HEAD: usize = 128;
/// Keeps the smallest share out of f16's subnormals.
const VALUE: f32 = 256.0;

#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub heads: usize,
    pub kv_heads: usize,
    pub dtype: DType,
    pub cached: DType,
}

impl Tally {
    pub fn trace(self) -> Module {
        let model = Tracer::new(self.dtype);
        let look_up = |name, heads: usize| model.weight(name, HEAD, heads * HEAD).gather(model.token_ids());
        let [keys, values] = ["k", "v"].map(|name| look_up(name, self.kv_heads).cast(self.cached));
        let attended = look_up("q", self.heads).attend(keys, values, HEAD, LN_2);
        model.finish(attended.output_rows().logits(model.weight("head", HEAD, self.heads * HEAD))).unwrap()
    }

    pub fn weights() -> Weights {
        Weights::from_fn(|name, ty: Type| -> Matrix {
            let one_hot = |token, value| {
                (0..ty.cols)
                    .map(|col| if token_of(col / HEAD, col % HEAD) == token { value } else { 0.0 })
                    .collect()
            };
            let row = |token| match name {
                "q" => query(token).take(ty.cols).collect(),
                "k" => one_hot(token, 1.0),
                _ => one_hot(token, VALUE),
            };
            (0..HEAD).map(row).collect()
        })
    }

    /// The result for the last of these tokens.
    pub fn attend(self, tokens: &[usize]) -> Vec<f32> {
        let mut tallies = [0.0; HEAD];
        tokens.iter().for_each(|&token| tallies[token] += 1.0);
        let mut scores = query(tokens[tokens.len() - 1]);
        let head = |head: usize| {
            let kv_head = head / (self.heads / self.kv_heads);
            let masses: [f32; HEAD] =
                std::array::from_fn(|col| tallies[token_of(kv_head, col)] * scores.next().unwrap().exp2());
            let total: f32 = masses.iter().sum();
            masses.map(|mass| VALUE * mass / total)
        };
        (0..self.heads).flat_map(head).collect()
    }
}

/// A page repeats a few tokens, so that it is a large part of their tallies. The last token is the only one of its
/// kind, so that it shows by itself if it is missed, or seen too soon.
pub fn random_tokens(length: usize, rng: &mut Rng) -> Vec<usize> {
    let last = rng.usize(..HEAD);
    let page = |_| [(); 3].map(|()| (last + rng.usize(1..HEAD)) % HEAD).into_iter().cycle().take(PAGE_TOKENS);
    (0..).flat_map(page).take(length - 1).chain([last]).collect()
}

/// The token that a column of a cached head stands for.
fn token_of(kv_head: usize, col: usize) -> usize {
    (kv_head + col) % HEAD
}

/// A token's queries, head after head.
fn query(token: usize) -> impl Iterator<Item = f32> {
    let mut rng = Rng::with_seed(token as u64);
    std::iter::repeat_with(move || rng.i8(-2..=2).into())
}
