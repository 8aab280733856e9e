//! The compiled GPU kernels of a [`crate::Plan`], and how to launch them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::plan::{Call, Schedule};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceCode {
    pub cubins: Vec<Vec<u8>>,
    /// One for each of the plan's schedules.
    pub schedules: Vec<ScheduleCode>,
    /// Settles a speculative step's lanes before it runs. It needs a block for each sequence.
    pub settle: Launch,
    /// Whether the kernels are tuned to start before their predecessors end.
    pub overlaps: bool,
    /// The working memory of sampling and of mixtures of experts, and where an all-gather arrives.
    pub scratch_bytes: usize,
    /// Where attention's blocks pass each other results. It must start with every bit set.
    pub mailbox_bytes: usize,
    /// How many `u32` counters the kernels need, which must start at zero.
    pub counters: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleCode {
    /// Runs first. Like `sampling`, its one operand is the logits.
    pub preamble: Launch,
    /// What each call runs, by the index of its kernel in the plan.
    pub kernels: BTreeMap<usize, Vec<Launch>>,
    pub sampling: Vec<Launch>,
    pub attention: AttentionWork,
}

impl ScheduleCode {
    /// A step's launches in order, each with the call that it is part of, if any.
    pub fn launches<'a>(
        &'a self,
        schedule: &'a Schedule,
    ) -> impl Iterator<Item = (&'a Launch, Option<&'a Call>)> {
        let of_call =
            |call: &'a Call| self.kernels[&call.kernel].iter().map(move |launch| (launch, Some(call)));
        let sampling = self.sampling.iter().map(|launch| (launch, None));
        [(&self.preamble, None)].into_iter().chain(schedule.calls.iter().flat_map(of_call)).chain(sampling)
    }
}

/// A kernel's parameters are the step's addresses, then one struct of its operands' addresses (the call's
/// arguments and then its results), then its tensor maps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub cubin: usize,
    pub entry: String,
    pub grid: [usize; 2],
    pub threads: usize,
    /// Of each thread. Known once the cubin is built.
    pub registers: Option<usize>,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// Blocks in a cluster. One means no clusters.
    pub cluster: usize,
    pub maps: Vec<TensorMap>,
    /// Whether it can ask L2 for some of the next attention's caches as it ends.
    pub prefetches: bool,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            cubin: 0,
            entry: String::new(),
            grid: [1, 1],
            threads: 0,
            registers: None,
            shared_bytes: 0,
            cluster: 1,
            maps: Vec::new(),
            prefetches: false,
        }
    }
}

/// Describes an operand to Hopper's copy engine, in swizzled boxes. A column is always two bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorMap {
    pub operand: usize,
    /// `None` for a cache, whose size is known only at load.
    pub rows: Option<usize>,
    pub cols: usize,
    pub box_rows: usize,
    /// 32 or 64.
    pub box_cols: usize,
}

/// How the host must cut a step's attention into items.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionWork {
    /// Whether a sequence that brings one token gets decode items. Otherwise it is a prefill like any other.
    pub has_decodes: bool,
    /// How many decode items fill the card.
    pub decode_items: usize,
    /// A context is split only if it is longer than this, since merging costs as much as reading that.
    pub unsplit_tokens: usize,
    /// A split context's parts are multiples of this.
    pub decode_granule: usize,
    /// How many prefill items fill the card.
    pub prefill_items: usize,
    /// The most tokens in a prefill item.
    pub prefill_tokens: usize,
    /// How many reads of a cached token a step must save for it to pay to attend to shared prefixes apart.
    /// `None` if these kernels cannot.
    pub least_shared_tokens: Option<usize>,
}

impl AttentionWork {
    /// How many tokens of a step's longer chunks may treat their past as a shared prefix. More would fill over half
    /// the card as they are.
    pub fn most_split_tokens(&self) -> usize {
        self.least_shared_tokens.map_or(0, |_| self.prefill_items / 2 * self.prefill_tokens)
    }

    /// The tokens that have decode items.
    pub fn most_decodes(&self, sequences: usize) -> usize {
        sequences + self.most_split_tokens()
    }

    pub fn most_decode_items(&self, sequences: usize) -> usize {
        self.most_decodes(sequences) + self.decode_items
    }

    pub fn most_prefill_items(&self, tokens: usize, sequences: usize) -> usize {
        tokens / self.prefill_tokens + sequences + self.prefill_items
    }

    /// How many partial results can wait in the mailbox at once.
    pub fn most_places(&self, sequences: usize) -> usize {
        let shared = self
            .least_shared_tokens
            .map_or(0, |_| self.most_decodes(sequences).max(self.prefill_items * self.prefill_tokens));
        self.most_decode_items(sequences) + shared
    }
}
