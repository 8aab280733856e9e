use super::run;
use crate::minifloat::Format;

#[test]
fn instructions_give_known_results() {
    let e4m3 = |instruction| format!("cvt.rn.satfinite.e4m3x2.{instruction}; cvt.u32.u16 %r0, %h0");
    for (instructions, expected) in [
        // 1 and -448, then 17 and 19, which are ties, then infinity and NaN.
        (&*e4m3("f32 %h0, 0f3f800000, 0fc3e00000"), 0x38fe),
        (&e4m3("f32 %h0, 0f41880000, 0f41980000"), 0x585a),
        (&e4m3("f32 %h0, 0f7f800000, 0f7fc00000"), 0x7e7f),
        (&e4m3("f16x2 %h0, 0x3c001800"), 0x3801),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0x7e81", 0x5f00_9800),
        ("cvt.rn.f16x2.f32 %r0, 0f477ff000, 0f33800000", 0x7c00_0001),
        ("cvt.rn.bf16x2.f32 %r0, 0f3f808000, 0f3f818000", 0x3f80_3f82),
        ("cvt.s32.s8 %r0, 0x180", -128i32 as u32),
        ("cvt.rni.s32.f32 %r0, 0f40200000", 2),
        ("lop3.b32 %r0, 0x12345678, 0x000f000f, 0x64006400, 0xea", 0x6404_6408),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8705", 0xff77_8055),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 4", -4i32 as u32),
        ("bfi.b32 %r0, 0xff5, 0x11111111, 8, 4", 0x1111_1511),
        ("shf.l.wrap.b32 %r0, 0xf0000000, 1, 36", 0x1f),
        ("popc.b64 %r0, 0x300000001", 3),
        ("mul.hi.s32 %r0, -2, 3", u32::MAX),
        ("sub.f16x2 %r0, 0x64046408, 0x64086408", 0xc400_0000),
        ("add.rn.bf16x2 %r0, 0x3f804000, 0x3f803f80", 0x4000_4040),
        ("mul.bf16x2 %r0, 0x4000c000, 0x40404040", 0x40c0_c0c0),
        // (1 + 2⁻⁷)² - 1 keeps its low bits only if it is rounded once.
        ("fma.rn.bf16x2 %r0, 0x3f813f81, 0x3f813f81, 0xbf82bf80", 0x3880_3c80),
        ("abs.f16x2 %r0, 0xbc004000", 0x3c00_4000),
        ("max.bf16x2 %r0, 0x7fffbf80, 0x3f80c000", 0x3f80_bf80),
        ("fma.rm.f32 %r0, 0f3f800000, 0f3f800000, 0fb0800000", 0x3f7f_ffff),
        ("setp.lt.u32 %p0, %thread, 3; vote.sync.ballot.b32 %r0, %p0, -1", 7),
        ("and.b32 %r1, %thread, 3; match.any.sync.b32 %r0, %r1, -1", 0x1111_1111),
        ("sub.s32 %r1, 5, %thread; redux.sync.min.s32 %r0, %r1, -1", -26i32 as u32),
        (
            "st.shared.u32 [%shared], 0; atom.shared.max.u32 %r1, [%shared], %thread; ld.shared.u32 %r0, [%shared]",
            31,
        ),
    ] {
        let body = format!("{instructions}; setp.eq.u32 %p3, %thread, 0; @%p3 st.global.u32 [%data], %r0;");
        assert_eq!(run(&body, 1, 32, &[0]), Ok(vec![expected]), "{instructions}");
    }
}

#[test]
fn every_small_float_survives_widening_and_halfway_goes_to_even() {
    for format in [Format::BF16, Format::F16, Format::E4M3, Format::E5M2] {
        for bits in (0..1 << format.bits).filter(|&bits| !format.widen(bits).is_nan()) {
            let (value, next) = (format.widen(bits), format.widen(bits + 1));
            assert_eq!(format.narrow(value, false), bits);
            if next.is_finite() {
                assert_eq!(format.narrow(value.midpoint(next), false), bits + bits % 2);
            }
        }
    }
}
