//! The kernel that chooses each token's experts.

use anyhow::{Result, ensure};
use ingot_ir::launch::Launch;
use ingot_ir::{Bucket, Function, Op, Value};

use crate::program::{MainLoop, Program, Source};

const WARPS: usize = 4;
/// Each lane of a warp keeps one.
const MOST_SLOTS: usize = 32;

pub fn source(kernel: &Function, anchor: Value, bucket: Bucket) -> Result<Source> {
    let Op::Route { top, normalise } = kernel[anchor].op else { unreachable!("the anchor is not a route") };
    let scores = kernel[anchor].operands[0];
    ensure!(top <= MOST_SLOTS, "on a GPU a token can go to at most {MOST_SLOTS} experts, not {top}");
    ensure!(kernel[scores].op == Op::Param && kernel.results == [anchor], "`route` shares no kernel");
    let mut program = Program::over_rows(kernel);
    program.address("scores", scores);
    Ok(program.finish(MainLoop {
        header: "route.cuh",
        call: format!("route_tokens<{WARPS}, {}, {top}, {normalise}>", kernel[scores].ty.cols),
        declarations: String::new(),
        resident_blocks: 1,
        launch: Launch {
            grid: [bucket.rows(kernel.extent()).div_ceil(WARPS), 1],
            threads: 32 * WARPS,
            ..Launch::default()
        },
    }))
}
