//! Attention at the sizes of real models: a grid of prefills, and the longest context.

use std::sync::{Mutex, PoisonError};

use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, DType};
use itertools::iproduct;
use rayon::prelude::*;

use super::tally::Tally;
use super::trial::Case;
use crate::gpu::targets;

/// Held by a test that takes much of the card's memory.
static CARD: Mutex<()> = Mutex::new(());

/// The grid of aiconfigurator's tables of prefill attention.
const HEADS: [usize; 11] = [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 64];
const SHARED_KV_HEADS: [usize; 4] = [1, 2, 4, 8];
const BATCHES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
const LENGTHS: [usize; 17] =
    [1, 16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 10240, 12288, 16384];
/// In a step. It is half as many where no heads are shared.
const MOST_TOKENS: usize = 131_072;

/// Enough that one's kernels run while another's steps are made and checked. The largest take 5 GiB each.
const EXECUTORS_AT_ONCE: usize = 6;

/// Prefills each batch of each length that has at most `most_tokens`, and returns how many it ran on each target.
fn check_grid(heads: &[usize], most_tokens: usize) -> usize {
    let models = heads.iter().flat_map(|&heads| {
        let shared =
            SHARED_KV_HEADS.into_iter().filter(move |&kv_heads| kv_heads < heads && heads % kv_heads == 0);
        shared.chain([heads]).map(move |kv_heads| Tally {
            heads,
            kv_heads,
            dtype: DType::F16,
            cached: DType::F16,
        })
    });
    let cap = |model: Tally| if model.heads == model.kv_heads { most_tokens / 2 } else { most_tokens };
    let cases = Case::compile(models.collect(), |model| vec![Bucket::mixed(cap(model), 256)]);

    let check = |case: &Case| {
        let shapes = iproduct!(BATCHES, LENGTHS).filter(|(batch, length)| batch * length <= cap(case.model));
        let pages = shapes.clone().map(|(batch, length)| batch * length.div_ceil(PAGE_TOKENS)).max();
        let mut trial = case.load(cap(case.model), pages);
        for (batch, length) in shapes.clone() {
            let sequences = trial.sequences(batch, length);
            trial.check_step(0, &sequences, 0..length);
        }
        shapes.count()
    };
    let _card = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    let threads = rayon::ThreadPoolBuilder::new().num_threads(EXECUTORS_AT_ONCE).build().unwrap();
    threads.install(|| cases.par_iter().with_max_len(1).map(check).sum::<usize>()) / targets().len()
}

/// Fills the context in chunks, three times: its last token comes in a prefill, and as a decode in each bucket.
fn check_context(heads: usize, kv_heads: usize, context: usize, chunk: usize) {
    let models =
        [DType::BF16, DType::E4M3].map(|cached| Tally { heads, kv_heads, dtype: DType::BF16, cached });
    let cases = Case::compile(models.into(), |_| vec![Bucket::mixed(chunk, 8), Bucket::decode(1)]);
    let _card = CARD.lock().unwrap_or_else(PoisonError::into_inner);
    for case in &cases {
        let mut trial = case.load(context, None);
        for (last_bucket, last_tokens) in [(0, chunk), (0, 1), (1, 1)] {
            let (sequence, cut) = (trial.sequences(1, context), context - last_tokens);
            for start in (0..cut).step_by(chunk) {
                trial.check_step(0, &sequence, start..cut.min(start + chunk));
            }
            trial.check_step(last_bucket, &sequence, cut..context);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_prefill_of_the_grid_is_right() {
    assert_eq!(check_grid(&HEADS, MOST_TOKENS), 5115);
}

#[test]
#[ignore = "needs a GPU"]
fn the_longest_context_is_right_up_to_the_last_page_of_a_full_pool() {
    check_context(16, 4, 131_072, 8192);
}

/// The simulator can run this one.
#[test]
#[ignore = "needs a GPU"]
fn small_prefills_and_a_short_context_are_right() {
    assert_eq!(check_grid(&[4], 256), 66);
    check_context(4, 2, 640, 256);
}
