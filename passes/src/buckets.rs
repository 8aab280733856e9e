//! The bucket sizes used when the user chooses none.

use ingot_ir::{Bucket, Target};

/// Padded rows cost little, since their tiles exit at once. Sizes need only be close enough for each
/// bucket's tiles to suit all its steps.
const DECODE_SIZES: [usize; 12] = [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512];
const MIXED_SIZES: [usize; 14] = [8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192];

/// Buckets for every step of up to `max_tokens` tokens from up to `max_sequences` sequences.
pub fn default_buckets(target: &Target, max_tokens: usize, max_sequences: usize) -> Vec<Bucket> {
    // The CPU has no tiles to choose and no grids to fix.
    let up_to = |sizes: &'static [usize], last: usize| {
        sizes.iter().copied().filter(move |&size| target.sm.is_some() && size < last).chain([last])
    };
    let decode = up_to(&DECODE_SIZES, max_sequences.min(max_tokens)).map(Bucket::decode);
    decode.chain(up_to(&MIXED_SIZES, max_tokens).map(|tokens| Bucket::mixed(tokens, max_sequences))).collect()
}
