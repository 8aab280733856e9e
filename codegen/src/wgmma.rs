//! Spells out `wgmma`, whose operand list grows with its width, so that no template can.

use ingot_ir::DType;
use itertools::Itertools;

/// Where the left factor lies, and how the right one lies in shared memory.
#[derive(Clone, Copy)]
pub enum Form {
    /// Both in shared memory, with the depth along their rows.
    Shared,
    /// The same, but with the left in registers.
    Registers,
    /// The left in registers, and the right with the depth along its columns.
    RegistersByTransposed,
}

/// Declares `name::run(sum, left, right, accumulate)` for a product of 64 × `cols`, 32 bytes deep.
pub fn declare(name: &str, form: Form, dtype: DType, cols: usize) -> String {
    let (sums, depth) = (cols / 2, 32 / dtype.bytes());
    let operands = |range: std::ops::Range<usize>| range.map(|index| format!("%{index}")).join(", ");
    let transposes = match form {
        // FP8 cannot be transposed, so it has no such operands.
        _ if dtype == DType::E4M3 => "",
        Form::Shared => ", 0, 0",
        Form::Registers => ", 0",
        Form::RegistersByTransposed => ", 1",
    };
    let (left_type, left, left_values) = match form {
        Form::Shared => ("u64", format!("%{}", sums + 2), r#""l"(left)"#),
        Form::Registers | Form::RegistersByTransposed => (
            "uint4",
            format!("{{{}}}", operands(sums + 2..sums + 6)),
            r#""r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w)"#,
        ),
    };
    format!(
        r#"struct {name} {{
  static INLINE void run(float (&sum)[{sums}], {left_type} left, u64 right, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{accumulate}, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.f32.{dtype}.{dtype} {{{sum_list}}}, {left}, %{sums}, p, 1, 1{transposes}; }}"
                 : {sum_values}
                 : "l"(right), "r"(int(accumulate)), {left_values});
  }}
}};

"#,
        accumulate = sums + 1,
        sum_list = operands(0..sums),
        sum_values = (0..sums).map(|index| format!(r#""+f"(sum[{index}])"#)).join(", "),
    )
}
