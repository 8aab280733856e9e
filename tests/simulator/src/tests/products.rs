//! Products of e4m3 matrices, with fragments as the PTX ISA's tables give them.

use super::{run, upload};
use crate::minifloat::Format;
use crate::tensor_map::TensorMap;

const DEPTH: usize = 128;

/// Small whole numbers, whose sums are exact. Rows from 64 on are the right factor's columns.
fn element(row: usize, k: usize) -> f32 {
    ((row * 7 + k * 3 + row * k / 5) % 13) as f32 - 6.0
}

fn factors() -> u64 {
    upload(&Vec::from_iter(
        (0..72 * DEPTH).map(|at| Format::E4M3.narrow(element(at / DEPTH, at % DEPTH), true) as u8),
    ))
}

/// Loads the left fragment into `%r4` to `%r7`, and with `%rd1` points at the right's.
fn load_fragments(factors: u64, k: usize) -> String {
    format!(
        "shr.u32 %r8, %thread, 5; bfe.u32 %r9, %thread, 2, 3; and.b32 %r10, %thread, 3;
        mad.wide.u32 %rd1, %r10, 4, {}; mad.wide.u32 %rd1, %r9, 128, %rd1; mad.wide.u32 %rd0, %r8, 2048, %rd1;
        ld.u32 %r4, [%rd0]; ld.u32 %r5, [%rd0+1024]; ld.u32 %r6, [%rd0+16]; ld.u32 %r7, [%rd0+1040];",
        factors + k as u64
    )
}

/// Starts copying `span` bytes of each row to shared memory, under the mbarrier at its end.
fn copy_factors(address: u64, span: u64) -> String {
    let map = TensorMap {
        address,
        element_bytes: 1,
        cols: 128,
        rows: 72,
        row_bytes: 128,
        box_cols: span,
        box_rows: 72,
        swizzle_bytes: span,
    };
    let map = upload(map.encode().unwrap().map(u64::to_le_bytes).as_flattened());
    format!(
        "setp.eq.u32 %p0, %thread, 0; @%p0 mbarrier.init.shared.b64 [%shared+16000], 1; bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%shared+16000], {};
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%shared], [{map}, {{0, 0}}], [%shared+16000];
        mbarrier.try_wait.parity.shared.b64 %p1, [%shared+16000], 0;",
        72 * span
    )
}

fn descriptor(span: u64, row: u64, k: usize) -> u64 {
    (1024 + row * span + k as u64) >> 4 | (8 * span) >> 4 << 32 | if span == 128 { 1 } else { 2 } << 62
}

fn wgmma(left: &str, span: u64, k: usize) -> String {
    format!(
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {{%r0, %r1, %r2, %r3}}, {left}, {}, {}, 1, 1;
        wgmma.commit_group.sync.aligned;",
        descriptor(span, 64, k),
        u32::from(k > 0)
    )
}

/// `body` must leave the sums over `depth` in `%r0` to `%r3`.
fn check(body: &str, depth: usize) {
    let store = "mad.wide.u32 %rd0, %thread, 16, %data; st.global.v4.u32 [%rd0], {%r0, %r1, %r2, %r3};";
    for (at, sum) in run(&format!("{body} {store}"), 1, 128, &[0; 512]).unwrap().into_iter().enumerate() {
        let (warp, lane, index) = (at / 128, at / 4 % 32, at % 4);
        let (row, col) = (16 * warp + lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
        assert_eq!(f32::from_bits(sum), (0..depth).map(|k| element(row, k) * element(64 + col, k)).sum());
    }
}

#[test]
fn mma_multiplies() {
    let multiply = "ld.u32 %r8, [%rd1+8192]; ld.u32 %r9, [%rd1+8208];
        mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32
            {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {0, 0, 0, 0};";
    check(&(load_fragments(factors(), 0) + multiply), 32);
}

#[test]
fn wgmma_multiplies_swizzled_boxes() {
    let factors = factors();
    for (span, from_registers) in [(64, false), (64, true), (128, false), (128, true)] {
        let mut body = copy_factors(factors, span);
        for k in (0..span as usize).step_by(32) {
            let left = if from_registers {
                "{%r4, %r5, %r6, %r7}".into()
            } else {
                descriptor(span, 0, k).to_string()
            };
            body +=
                &(load_fragments(factors, k) + &wgmma(&left, span, k) + "wgmma.wait_group.sync.aligned 0;");
        }
        check(&body, span as usize);
    }
}

#[test]
fn a_copy_cannot_overwrite_what_wgmma_is_reading() {
    let copy = copy_factors(factors(), 128);
    let body = [&copy, &wgmma("{0, 0, 0, 0}", 128, 0), "wgmma.wait_group.sync.aligned 1;", &copy].concat();
    assert!(run(&body, 1, 128, &[]).unwrap_err().contains("a wgmma that is still running"));
}
