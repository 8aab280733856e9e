//! Kernels with no anchor.

use std::collections::BTreeMap;

use ingot_ir::launch::Launch;
use ingot_ir::{Bucket, Function, Value};

use crate::emit::{MOST_LANES, Purpose, indented, natural_width, row_function};
use crate::program::{MainLoop, Program, Source};

const THREADS: std::ops::RangeInclusive<usize> = 32..=512;

pub fn source(kernel: &Function, bucket: Bucket) -> Source {
    let mut program = Program::over_rows(kernel);
    let mut by_width: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
    for &result in &kernel.results {
        by_width.entry(natural_width(program.scope(), result)).or_default().push(result);
    }

    let mut loops = Vec::new();
    for (&width, results) in &by_width {
        let function = row_function(program.scope(), Purpose::Store(results), width, MOST_LANES);
        loops.push(format!("for_each_result<{width}, {}>(rows, [&](int row, u32 col) {{", function.lanes));
        loops.extend(indented(function.body).chain(["});".into()]));
    }
    program.template("class R", "void results(const Step& step, const R& rows)", loops);

    let widest = kernel.nodes().map(|(_, node)| node.ty.cols).max().unwrap_or(1);
    let threads = widest.div_ceil(MOST_LANES).next_power_of_two().clamp(*THREADS.start(), *THREADS.end());
    program.finish(MainLoop {
        header: "rows.cuh",
        call: format!("loop_kernel<{threads}>"),
        declarations: String::new(),
        resident_blocks: 1,
        launch: Launch { grid: [bucket.rows(kernel.extent()), 1], threads, cluster: 1, ..Launch::default() },
    })
}
