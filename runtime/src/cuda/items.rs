//! Cuts a step's attention into the items that its kernels' blocks take.

use ingot_ir::launch::AttentionWork;
use ingot_kernels::step::{DecodeItem, PrefillItem};

use crate::step::Chunk;

/// Splits long contexts until the items fill the card. There are at most `work.decode_items` more items than
/// chunks.
pub fn decode_items(chunks: &[Chunk], work: AttentionWork) -> Vec<DecodeItem> {
    let decodes = || chunks.iter().filter(|chunk| chunk.rows.len() == 1);
    let total: usize = decodes().map(|chunk| chunk.position + 1).sum();
    let share = total.div_ceil(work.decode_items).max(2 * work.decode_granule);

    let mut items = Vec::new();
    for chunk in decodes() {
        let length = chunk.position + 1;
        // Rounding to the nearest count keeps equal contexts from spilling into a second wave.
        let parts = if length <= work.unsplit_tokens { 1 } else { ((length + share / 4) / share).max(1) };
        let part = length.div_ceil(parts).next_multiple_of(work.decode_granule);
        let first_item = items.len() as u32;
        items.extend((0..length).step_by(part).map(|begin| DecodeItem {
            row: chunk.rows.start as u32,
            pages: chunk.pages.start as u32,
            length: length as u32,
            begin: begin as u32,
            end: length.min(begin + part) as u32,
            first_item,
            padding: [0; 2],
        }));
    }
    items
}

/// A sequence's items stay together, so that they share its pages through L2. Its longest come first, so
/// that the step ends on short ones.
pub fn prefill_items(chunks: &[Chunk], work: AttentionWork) -> impl Iterator<Item = PrefillItem> {
    chunks.iter().filter(|chunk| chunk.rows.len() > 1).flat_map(move |chunk| {
        (0..chunk.rows.len()).step_by(work.prefill_tokens).rev().map(move |start| PrefillItem {
            row: (chunk.rows.start + start) as u32,
            pages: chunk.pages.start as u32,
            position: (chunk.position + start) as u32,
            tokens: work.prefill_tokens.min(chunk.rows.len() - start) as u32,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: AttentionWork =
        AttentionWork { decode_items: 33, unsplit_tokens: 512, decode_granule: 128, prefill_tokens: 42 };

    #[test]
    fn items_cover_every_token_once_and_stay_within_their_cap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut rows = 0..0;
            let chunk = |_| {
                rows = rows.end..rows.end + if rng.bool() { 1 } else { rng.usize(2..300) };
                let scale = 1 << rng.usize(1..17);
                Chunk { rows: rows.clone(), position: rng.usize(0..scale), pages: 0..0 }
            };
            let chunks: Vec<Chunk> = (0..12).map(chunk).collect();
            let (decodes, prefills) =
                (decode_items(&chunks, WORK), Vec::from_iter(prefill_items(&chunks, WORK)));
            assert!(decodes.len() <= WORK.decode_items + chunks.len());

            for chunk in &chunks {
                let is_own = |row: u32| chunk.rows.contains(&(row as usize));
                let parts: Vec<_> = decodes.iter().filter(|item| is_own(item.row)).collect();
                let mut rows: Vec<u32> = prefills
                    .iter()
                    .filter(|item| is_own(item.row))
                    .flat_map(|item| item.row..item.row + item.tokens)
                    .collect();
                rows.extend(parts.first().map(|item| item.row));
                rows.sort();
                assert!(rows.iter().map(|&row| row as usize).eq(chunk.rows.clone()));
                if let Some(first) = parts.first() {
                    assert!(parts.iter().flat_map(|item| item.begin..item.end).eq(0..=chunk.position as u32));
                    assert!(
                        decodes[first.first_item as usize..]
                            .iter()
                            .take(parts.len())
                            .eq(parts.iter().copied())
                    );
                }
            }
        }
    }
}
