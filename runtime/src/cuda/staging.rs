//! Packs a step into the one buffer that is uploaded before it runs, and unpacks its reports.

use bytemuck::Pod;
use ingot_ir::launch::AttentionWork;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, Input, Phase};
use ingot_kernels::speculation::{Lane, Settling};
use ingot_kernels::step as device;
use itertools::Itertools;

use super::items::Items;
use super::prefixes::SharedPrefix;
use crate::step::{Logprobs, MAX_EDITS, MAX_TOP_LOGPROBS, Output, Sample, Step, Token};

const _: () = assert!(MAX_TOP_LOGPROBS == device::MAX_TOP_LOGPROBS);
const ALIGNMENT: usize = 16;

/// Where a bucket's arrays lie in the step buffer. The header comes first. Arrays with no tight cap come
/// last, so that only what a step uses of them is copied.
#[derive(Clone, Copy)]
pub struct Layout {
    pub bucket: Bucket,
    pub work: AttentionWork,
    /// Zeros, in a step with no lanes.
    pub settling: usize,
    token_ids: usize,
    positions: usize,
    slots: usize,
    long: usize,
    output_rows: usize,
    outputs: usize,
    decode_items: usize,
    prefill_items: usize,
    members: usize,
    pages: usize,
}

impl Layout {
    pub fn new(bucket: Bucket, work: AttentionWork) -> Self {
        let Bucket { phase, tokens, outputs } = bucket;
        let mut end = size_of::<device::Header>();
        let mut reserve = |bytes: usize| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + bytes;
            start
        };
        let prefill_items = if phase == Phase::Mixed || !work.has_decodes {
            work.most_prefill_items(tokens, outputs)
        } else {
            0
        };
        Self {
            bucket,
            work,
            settling: reserve(size_of::<Settling>()),
            token_ids: reserve(4 * tokens),
            positions: reserve(4 * tokens),
            slots: reserve(4 * tokens),
            long: reserve(4 * tokens),
            output_rows: reserve(4 * outputs),
            outputs: reserve(outputs * size_of::<device::Output>()),
            decode_items: reserve(work.most_decode_items(outputs) * size_of::<device::DecodeItem>()),
            prefill_items: reserve(prefill_items * size_of::<device::PrefillItem>()),
            members: reserve(work.most_decodes(outputs) * size_of::<device::Member>()),
            pages: reserve(0),
        }
    }

    /// The most that any step of this bucket packs into.
    pub fn most_bytes(&self, context: usize, vocabulary: usize) -> usize {
        let masks = 4 * self.bucket.outputs * vocabulary.div_ceil(32);
        self.most_unedited_bytes(context) + masks + MAX_EDITS * size_of::<device::Edit>()
    }

    /// The same for a step with no edits or masks.
    pub fn most_unedited_bytes(&self, context: usize) -> usize {
        self.pages + self.bucket.outputs * (4 * context.div_ceil(PAGE_TOKENS) + size_of::<Lane>()) + ALIGNMENT
    }

    pub fn input(&self, input: Input) -> usize {
        match input {
            Input::TokenIds => self.token_ids,
            Input::Positions => self.positions,
            Input::LongerThan(_) => self.long,
            Input::OutputRows => self.output_rows,
        }
    }

    /// `common` with the arrays of a step buffer at `common.header`.
    pub fn addresses(&self, common: device::Step) -> device::Step {
        let at = |offset: usize| common.header + offset as u64;
        device::Step {
            token_ids: at(self.token_ids),
            slots: at(self.slots),
            outputs: at(self.outputs),
            decode_items: at(self.decode_items),
            prefill_items: at(self.prefill_items),
            members: at(self.members),
            pages: at(self.pages),
            ..common
        }
    }

    /// Packs a step that will be copied to the address `buffer`, and returns its length.
    pub fn pack(
        &self,
        step: &Step,
        prefixes: &[SharedPrefix],
        into: &mut [u8],
        buffer: u64,
        reports: u64,
    ) -> usize {
        // Kernels may load from a padded row, so it must not hold another bucket's leftovers.
        into[..self.pages].fill(0);
        let token_id = |token: &Token| match *token {
            Token::Known(id) => id,
            Token::Sampled { output } => !output,
        };
        let places = || {
            step.chunks
                .iter()
                .flat_map(|chunk| (chunk.position..).take(chunk.rows.len()).map(move |at| (chunk, at)))
        };
        let slots = places().map(|(chunk, position)| {
            step.pages[chunk.pages.start + position / PAGE_TOKENS] * PAGE_TOKENS as u32
                + (position % PAGE_TOKENS) as u32
        });
        write(into, self.token_ids, step.tokens.iter().map(token_id));
        write(into, self.positions, places().map(|(_, position)| position as u32));
        write(into, self.slots, slots);
        for rows in &step.long_rows {
            write(into, self.long + 4 * rows.start, rows.clone().map(|_| 1u32));
        }
        write(into, self.output_rows, step.outputs.iter().map(|output| output.row as u32));
        write(into, self.outputs, step.outputs.iter().map(pack_output));
        let items = Items::new(&step.chunks, prefixes, self.work);
        write(into, self.members, items.members);
        let decode_items = write(into, self.decode_items, items.decodes);
        let prefill_items = write(into, self.prefill_items, items.prefills);

        let masks = self.pages + 4 * write(into, self.pages, step.pages.iter().copied());
        let edits = masks + 4 * write(into, masks, step.masks.iter().copied());
        let packed = step.edits.iter().map(|edit| device::Edit {
            token: edit.token,
            penalty: edit.penalty,
            bias: edit.bias,
        });
        let end = edits + size_of::<device::Edit>() * write(into, edits, packed);
        let header = device::Header {
            tokens: step.tokens.len() as u32,
            outputs: step.outputs.len() as u32,
            decode_items: decode_items as u32,
            prefill_items: prefill_items as u32,
            pages: step.pages.len() as u32,
            padding: 0,
            edits: buffer + edits as u64,
            masks: buffer + masks as u64,
            reports,
        };
        write(into, 0, [header]);
        end
    }

    /// Adds lanes to a packed step of `bytes`, and returns its new length. `sources` has the arrays that lie elsewhere.
    pub fn pack_lanes(
        &self,
        lanes: &[Lane],
        sources: Settling,
        into: &mut [u8],
        buffer: u64,
        bytes: usize,
    ) -> usize {
        let (start, at) = (bytes.next_multiple_of(ALIGNMENT), |offset: usize| buffer + offset as u64);
        let settling = Settling {
            count: lanes.len() as u64,
            lanes: at(start),
            header: buffer,
            pages: at(self.pages),
            token_ids: at(self.token_ids),
            positions: at(self.positions),
            slots: at(self.slots),
            outputs: at(self.outputs),
            decode_items: at(self.decode_items),
            ..sources
        };
        write(into, self.settling, [settling]);
        start + size_of::<Lane>() * write(into, start, lanes.iter().copied())
    }
}

/// Returns how many items it wrote.
fn write<T: Pod>(into: &mut [u8], offset: usize, items: impl IntoIterator<Item = T>) -> usize {
    let mut places = into[offset..].chunks_exact_mut(size_of::<T>());
    let mut place = || places.next().expect("the scheduler keeps a step within its bucket");
    items.into_iter().map(|item| place().copy_from_slice(bytemuck::bytes_of(&item))).count()
}

fn pack_output(output: &Output) -> device::Output {
    let optional = |value: Option<usize>| value.map_or(-1, |value| value as i32);
    device::Output {
        key: output.draw.key,
        temperature: output.draw.temperature,
        top_p: output.draw.top_p,
        min_p: output.draw.min_p,
        top_k: output.draw.top_k.min(i32::MAX as u32),
        forced: optional(output.forced.map(|token| token as usize)),
        top_logprobs: optional(output.logprobs),
        mask: optional(output.mask),
        first_edit: output.edits.start as u32,
        edits: output.edits.len() as u32,
        padding: 0,
    }
}

/// `alternatives` is how many top logprobs the report has, if it has logprobs at all.
pub fn unpack(report: &device::Report, alternatives: Option<usize>) -> Sample {
    let token = u32::try_from(report.token).ok();
    let logprobs = token.and(alternatives).map(|count| {
        let top = report.top_tokens.into_iter().zip(report.top_logprobs).take(count);
        let top = top.sorted_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))).collect();
        Logprobs { chosen: report.logprob, rank: report.rank, top }
    });
    Sample { token, logprobs }
}
