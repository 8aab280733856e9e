//! Cuts a step's attention into the items that its kernels' blocks take.
//!
//! Where several items cover one token's context, each posts its part in a place of its own in the mailbox.
//! A token's places are consecutive, and its last item collects the others.

use std::ops::Range;

use ingot_ir::launch::AttentionWork;
use ingot_kernels::step::{DecodeItem, Member, PrefillItem};

use super::prefixes::{GRANULE, SharedPrefix};
use crate::step::Chunk;

/// A shorter part of a shared prefix would take longer to post and collect than to compute.
const LEAST_SHARED_PART: usize = 8 * GRANULE;

/// Collecting one more part takes as long as attending to this many more tokens.
const COLLECTED_TOKENS: usize = 32;

#[derive(Default)]
pub struct Items {
    pub decodes: Vec<DecodeItem>,
    pub prefills: Vec<PrefillItem>,
    pub members: Vec<Member>,
}

/// A token for the decode kernel, with the keys that no shared prefix covers.
struct Decode {
    row: usize,
    pages: usize,
    keys: Range<usize>,
    shared_parts: usize,
}

impl Items {
    /// [`AttentionWork`] says how many items and places there can be.
    pub fn new(chunks: &[Chunk], prefixes: &[SharedPrefix], work: AttentionWork) -> Self {
        let rows_of = |prefix: &SharedPrefix| {
            Vec::from_iter(prefix.members.iter().flat_map(|&member| chunks[member].rows.clone()))
        };
        let whole_items: usize =
            prefixes.iter().map(|prefix| rows_of(prefix).len().div_ceil(work.prefill_tokens)).sum();
        let parts_of = |prefix: &SharedPrefix| {
            let parts = (work.prefill_items / whole_items).min(prefix.tokens / LEAST_SHARED_PART);
            split(0..prefix.tokens, parts, GRANULE)
        };
        // For each chunk, the tokens and the parts that a shared prefix covers.
        let mut shared = vec![(0, 0); chunks.len()];
        for prefix in prefixes {
            prefix
                .members
                .iter()
                .for_each(|&member| shared[member] = (prefix.tokens, parts_of(prefix).count()));
        }

        let (mut items, mut decodes) = (Self::default(), Vec::new());
        for (chunk, (begin, shared_parts)) in chunks.iter().zip(shared) {
            if !work.has_decodes || (chunk.rows.len() > 1 && shared_parts == 0) {
                items.add_prefill(chunk, work);
                continue;
            }
            let decode =
                |(row, end)| Decode { row, pages: chunk.pages.start, keys: begin..end, shared_parts };
            decodes.extend(chunk.rows.clone().zip(chunk.position + 1..).map(decode));
        }
        let first_places = items.add_decodes(&decodes, work);
        for prefix in prefixes {
            for rows in rows_of(prefix).chunks(work.prefill_tokens) {
                items.prefills.extend(parts_of(prefix).enumerate().map(|(part, keys)| PrefillItem {
                    row: items.members.len() as u32,
                    pages: chunks[prefix.members[0]].pages.start as u32,
                    begin: keys.start as u32,
                    position: keys.end as u32,
                    tokens: rows.len() as u32,
                    part: part as i32,
                    padding: [0; 2],
                }));
                let member = |&row: &usize| Member { row: row as u32, first_place: first_places[row] };
                items.members.extend(rows.iter().map(member));
            }
        }
        items
    }

    /// Splits long contexts until the items fill the card. Returns each row's first place.
    fn add_decodes(&mut self, decodes: &[Decode], work: AttentionWork) -> Vec<u32> {
        let total: usize = decodes.iter().map(|decode| decode.keys.len()).sum();
        let share = total.div_ceil(work.decode_items).max(work.decode_granule);

        let (mut first_places, mut place) = (vec![0; decodes.last().map_or(0, |last| last.row + 1)], 0);
        for &Decode { row, pages, ref keys, shared_parts } in decodes {
            // Rounding mostly down keeps equal contexts from spilling into a second wave.
            let parts = if keys.len() <= work.unsplit_tokens { 1 } else { (keys.len() + share / 4) / share };
            let parts = parts.min((keys.len() / COLLECTED_TOKENS).isqrt());
            first_places[row] = place;
            place += shared_parts as u32;
            for part in split(keys.clone(), parts, work.decode_granule) {
                self.decodes.push(DecodeItem {
                    row: row as u32,
                    pages: pages as u32,
                    length: keys.end as u32,
                    begin: part.start as u32,
                    end: part.end as u32,
                    first_place: first_places[row],
                    place,
                    padding: 0,
                });
                place += u32::from(part.end < keys.end);
            }
        }
        first_places
    }

    /// A sequence's items stay together, so that they share its pages through L2. Its longest come first, so
    /// that the step ends on short ones.
    fn add_prefill(&mut self, chunk: &Chunk, work: AttentionWork) {
        self.prefills.extend((0..chunk.rows.len()).step_by(work.prefill_tokens).rev().map(|start| {
            PrefillItem {
                row: (chunk.rows.start + start) as u32,
                pages: chunk.pages.start as u32,
                begin: 0,
                position: (chunk.position + start) as u32,
                tokens: work.prefill_tokens.min(chunk.rows.len() - start) as u32,
                part: -1,
                padding: [0; 2],
            }
        }));
    }
}

/// At least one part and at most `parts`, all but the last a multiple of `granule`.
fn split(keys: Range<usize>, parts: usize, granule: usize) -> impl Iterator<Item = Range<usize>> {
    let (length, end) = (keys.len().div_ceil(parts.max(1)).next_multiple_of(granule), keys.end);
    keys.step_by(length).map(move |start| start..end.min(start + length))
}

#[cfg(test)]
mod tests {
    use ingot_ir::plan::PAGE_TOKENS;
    use itertools::Itertools;

    use super::*;
    use crate::cuda::prefixes::shared_prefixes;
    use crate::step::Step;

    const SEQUENCES: usize = 40;
    const WORK: AttentionWork = AttentionWork {
        has_decodes: true,
        decode_items: 33,
        unsplit_tokens: 512,
        decode_granule: 128,
        prefill_items: 16,
        prefill_tokens: 10,
        least_shared_tokens: Some(4096),
    };

    /// Each sequence starts with some of the pages of one of two families.
    fn random_step(rng: &mut fastrand::Rng) -> Step {
        let mut step = Step::default();
        for _ in 0..SEQUENCES {
            let start = step.chunks.last().map_or(0, |chunk| chunk.rows.end);
            let rows =
                start..start + if rng.u8(..4) > 0 { 1 } else { 1 + (rng.usize(1..300) >> rng.u8(..6)) };
            let scale = 1 << rng.usize(1..15);
            let (position, family, first) = (rng.usize(0..scale), rng.u32(1..3) << 20, step.pages.len());
            let pages = first..first + (position + rows.len()).div_ceil(PAGE_TOKENS);
            let shared = rng.usize(0..=position / PAGE_TOKENS);
            step.pages.extend(
                pages
                    .clone()
                    .map(|at| if at - first < shared { family + (at - first) as u32 } else { at as u32 }),
            );
            step.chunks.push(Chunk { rows, position, pages });
        }
        step
    }

    #[test]
    fn items_cover_every_key_once_and_stay_within_their_caps() {
        let (mut rng, mut steps_that_share, mut steps_that_split) = (fastrand::Rng::with_seed(1), 0, 0);
        for _ in 0..200 {
            let step = random_step(&mut rng);
            let prefixes = shared_prefixes(&step, WORK);
            steps_that_share += usize::from(!prefixes.is_empty());
            let Items { decodes, prefills, members } = Items::new(&step.chunks, &prefixes, WORK);
            assert!(decodes.len() <= WORK.most_decode_items(SEQUENCES));
            assert!(members.len() <= WORK.most_decodes(SEQUENCES));
            assert!(
                prefills.len() <= WORK.most_prefill_items(step.chunks[SEQUENCES - 1].rows.end, SEQUENCES)
            );

            // Each part of a decode's context: its row, its place, its keys, and the table that it reads.
            let own = decodes.iter().map(|item| (item.row, item.place, item.begin..item.end, item.pages));
            let shared = prefills.iter().filter(|item| item.part >= 0).flat_map(|item| {
                let members = members[item.row as usize..][..item.tokens as usize].iter();
                members.map(|member| {
                    (member.row, member.first_place + item.part as u32, item.begin..item.position, item.pages)
                })
            });
            let parts = own.chain(shared).sorted_by_key(|part| (part.0, part.1)).collect_vec();
            let by_row = parts.chunk_by(|a, b| a.0 == b.0);
            let posted = by_row
                .clone()
                .flat_map(|parts| &parts[..parts.len() - 1])
                .map(|part| part.1 as usize)
                .collect_vec();
            assert!(
                posted.iter().copied().eq(0..posted.len()) && posted.len() <= WORK.most_places(SEQUENCES)
            );

            let is_split = |chunk: &Chunk| {
                prefixes.iter().any(|prefix| step.chunks[prefix.members[0]].rows == chunk.rows)
            };
            let (decoded, whole): (Vec<_>, Vec<_>) =
                step.chunks.iter().partition(|chunk| chunk.rows.len() == 1 || is_split(chunk));
            steps_that_split += usize::from(decoded.iter().any(|chunk| chunk.rows.len() > 1));
            let tokens = decoded
                .iter()
                .flat_map(|&chunk| (chunk.position..).take(chunk.rows.len()).map(move |at| (chunk, at)));
            for (parts, (chunk, position)) in by_row.zip_eq(tokens) {
                let page = |table: usize, key: u32| step.pages[table + key as usize / PAGE_TOKENS];
                let read = parts
                    .iter()
                    .flat_map(|(.., keys, table)| keys.clone().map(|key| (key, page(*table as usize, key))));
                assert!(read.eq((0..=position as u32).map(|key| (key, page(chunk.pages.start, key)))));
            }
            let prefilled = prefills
                .iter()
                .filter(|item| item.part < 0)
                .flat_map(|item| item.row..item.row + item.tokens);
            let expected = whole.iter().flat_map(|chunk| chunk.rows.clone());
            assert!(prefilled.map(|row| row as usize).sorted().eq(expected));
        }
        assert!((1..200).contains(&steps_that_share) && (1..200).contains(&steps_that_split));
    }
}
