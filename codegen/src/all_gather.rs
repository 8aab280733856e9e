//! The kernel that ends an all-gather. The runtime launches the collectives themselves.

use ingot_ir::launch::Launch;
use ingot_ir::parallel::Exchange;
use ingot_ir::{Bucket, Function};

use crate::program::{MainLoop, Program, Source};

pub fn source(kernel: &Function, Exchange { ranks, operand, .. }: Exchange, bucket: Bucket) -> Source {
    let (word, words) = match operand.row_bytes() {
        bytes if bytes % 16 == 0 => ("uint4", bytes / 16),
        _ => ("u8", operand.row_bytes()),
    };
    Program::over_rows(kernel).finish(MainLoop {
        header: "all_gather.cuh",
        call: format!("interleave<{word}, {words}>"),
        declarations: String::new(),
        resident_blocks: 1,
        launch: Launch {
            grid: [bucket.rows(operand.rows), ranks],
            threads: words.next_power_of_two().clamp(32, 1024),
            ..Launch::default()
        },
    })
}
