//! Kernels with no anchor.

use std::collections::BTreeMap;

use ingot_ir::launch::Launch;
use ingot_ir::{Bucket, Function, Numerics, Op, Target, Value};

use crate::emit::{MOST_LANES, Purpose, indented, natural_width, row_function};
use crate::program::{MainLoop, Program, Source, statistics};

const THREADS: std::ops::RangeInclusive<usize> = 32..=512;

/// How many loads a thread has the registers to wait for.
const LOADS_IN_FLIGHT: usize = 8;
/// With this many rows for each multiprocessor, narrow blocks keep more bytes on their way than wide ones.
const MANY_ROWS: usize = 4;
const CALLS_FOR_MANY_ROWS: usize = 4;

pub fn source(kernel: &Function, bucket: Bucket, numerics: Numerics, target: &Target) -> Source {
    let mut program = Program::over_rows(kernel);
    let mut by_width: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
    for &result in &kernel.results {
        by_width.entry(natural_width(program.scope(), result)).or_default().push(result);
    }

    let mut loops = Vec::new();
    for (&width, results) in &by_width {
        let function = row_function(program.scope(), Purpose::Store(results), width, MOST_LANES);
        let (lanes, batch) = (function.lanes, (LOADS_IN_FLIGHT / function.loads.max(1)).max(1));
        let meanwhile = if loops.is_empty() { "meanwhile" } else { "[] {}" };
        loops.push(format!(
            "for_each_result<{width}, {lanes}, {batch}>(rows, {meanwhile}, [&](int row, u32 col) {{"
        ));
        loops.extend(indented(function.body).chain(["});".into()]));
    }
    program.template("class R, class F", "void results(const Step& step, const R& rows, F meanwhile)", loops);

    let reduced = statistics(kernel).into_iter().filter_map(|value| match kernel[value].op {
        Op::Reduce { group, .. } => Some(group),
        _ => None,
    });
    let (rows, widest) =
        (bucket.rows(kernel.extent()), by_width.into_keys().chain(reduced).max().unwrap_or(1));
    // The order of a sum follows the block's shape.
    let has_many_rows = rows >= MANY_ROWS * target.cores && numerics == Numerics::Fast;
    let calls = if has_many_rows { CALLS_FOR_MANY_ROWS } else { 1 };
    let threads =
        widest.div_ceil(calls * MOST_LANES).next_power_of_two().clamp(*THREADS.start(), *THREADS.end());
    program.finish(MainLoop {
        header: "rows.cuh",
        call: format!("loop_kernel<{threads}>"),
        declarations: String::new(),
        resident_blocks: 1,
        launch: Launch { grid: [rows, 1], threads, ..Launch::default() },
    })
}
