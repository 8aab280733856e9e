use super::run;

#[test]
fn faults_are_named() {
    for (body, complaint) in [
        ("mul.wide.u32 %rd0, %thread, 4; add.u64 %rd0, %rd0, %data; st.u32 [%rd0], 0;", "thread 4, PTX:5"),
        ("ld.global.u32 %r0, [%data+16];", "out of bounds of a global allocation of 16"),
        ("ld.global.v2.u32 {%r0, %r1}, [%data+4];", "misaligned for 8 bytes"),
        ("st.shared.u32 [%shared+16384], 0;", "out of bounds of 16384 shared bytes"),
        ("ld.shared.u32 %r0, [%shared+-4];", "offset -4"),
        ("mbarrier.arrive.shared.b64 _, [%shared];", "no mbarrier has been initialised"),
        ("bar.sync 1, 64;", "deadlock"),
        (
            "mbarrier.init.shared.b64 [%shared], 1; mbarrier.try_wait.parity.shared.b64 %p0, [%shared], 0;",
            "deadlock",
        ),
        ("again: ld.volatile.global.u32 %r0, [%data]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;", "deadlock"),
        ("dp2a.lo.u32.u32 %r0, 1, 2, 3;", "`dp2a.lo.u32.u32` is not simulated"),
        ("add.cc.u32 %r0, 1, 2;", "`.cc` is unknown"),
    ] {
        let fault = run(body, 1, 32, &[0; 4]).unwrap_err();
        assert!(fault.contains(complaint) && fault.contains("example"), "{fault}");
    }
}

#[test]
fn a_copy_is_poison_until_it_is_waited_for() {
    let body = "cp.async.ca.shared.global [%shared], [%data], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 %r0, [%shared];
        cp.async.wait_group 0; ld.shared.u32 %r1, [%shared];
        st.global.v2.u32 [%data], {%r0, %r1};";
    assert_eq!(run(body, 1, 1, &[7, 0]), Ok(vec![u32::MAX, 7]));
}

#[test]
fn a_block_can_poll_for_a_later_one() {
    let body = "again: ld.relaxed.gpu.global.u32 %r0, [%data]; add.u32 %r1, %r0, %block;
        setp.ne.u32 %p0, %r1, 9; @%p0 bra again; red.global.add.u32 [%data], 1;";
    assert_eq!(run(body, 10, 1, &[0]), Ok(vec![10]));
}
