//! The kernels that begin and end every step.

use ingot_ir::launch::Launch;
use ingot_ir::{Bucket, Numerics, Target};

use crate::program::Source;

const THREADS: usize = 256;
const PICK_THREADS: usize = 1024;
const MOST_PARTS: usize = 80;
/// With no cap on the blocks, every row has this many parts, however many rows there are.
const FIXED_PARTS: usize = 16;
const SURVEY_BYTES: usize = 24;

pub struct Sampling {
    text: String,
    scan_blocks: usize,
    most_parts: usize,
}

impl Sampling {
    pub fn new(vocabulary: usize, numerics: Numerics, target: &Target) -> Self {
        let (scan_blocks, parts) = match numerics {
            Numerics::Fast => (6 * target.cores, MOST_PARTS),
            Numerics::BatchInvariant => (i32::MAX as usize, FIXED_PARTS),
        };
        let entry = |name: &str, threads: usize, call: String| {
            format!(
                "\nextern \"C\" __global__ __launch_bounds__({threads})\n\
                 void {name}(const __grid_constant__ Step step, float* logits) {{ {call}; }}\n"
            )
        };
        let text = [
            "#include \"sampling.cuh\"\n".to_owned(),
            entry("resolve", THREADS, "resolve_tokens(step)".into()),
            entry("edit", THREADS, format!("edit_logits<{vocabulary}>(step, logits)")),
            entry(
                "scan",
                THREADS,
                format!("scan_logits<{vocabulary}, {scan_blocks}, {parts}>(step, logits)"),
            ),
            entry(
                "pick",
                PICK_THREADS,
                format!("pick_tokens<{vocabulary}, {scan_blocks}, {parts}>(step, logits)"),
            ),
        ];
        Self { text: text.concat(), scan_blocks, most_parts: parts }
    }

    /// A source of its own, which is the same for every model.
    pub fn settle() -> Source {
        let text = "#include \"speculation.cuh\"\n\nextern \"C\" __global__ __launch_bounds__(32)\n\
                    void settle(const Settling* step) { settle_lanes(*step); }\n";
        Source { text: text.into(), launch: launch("settle", 1, 32) }
    }

    pub fn preamble(&self, bucket: Bucket) -> Source {
        self.source("resolve", bucket.tokens.div_ceil(THREADS), THREADS)
    }

    pub fn sources(&self, bucket: Bucket) -> Vec<Source> {
        vec![
            self.source("edit", bucket.outputs, THREADS),
            self.source("scan", self.scan_grid(bucket), THREADS),
            self.source("pick", bucket.outputs, PICK_THREADS),
        ]
    }

    pub fn scratch_bytes(&self, bucket: Bucket) -> usize {
        self.scan_grid(bucket) * SURVEY_BYTES
    }

    fn scan_grid(&self, bucket: Bucket) -> usize {
        self.scan_blocks.clamp(bucket.outputs, bucket.outputs * self.most_parts)
    }

    fn source(&self, entry: &str, blocks: usize, threads: usize) -> Source {
        Source { text: self.text.clone(), launch: launch(entry, blocks, threads) }
    }
}

fn launch(entry: &str, blocks: usize, threads: usize) -> Launch {
    Launch { entry: entry.into(), grid: [blocks, 1], threads, ..Launch::default() }
}
