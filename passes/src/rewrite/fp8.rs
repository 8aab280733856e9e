//! Settles how a bucket multiplies FP8 weights by activations that the model quantises.
//!
//! Tensor cores multiply two FP8 matrices at twice the rate. Where there are none that do, or so few rows that
//! only the weights' bytes cost time, the activations stay as they are and the main loop widens the weights.
//! That is the more exact, and leaves a norm free to fuse.

use ingot_ir::fused::{MAX_PROLOGUE_ROWS, Storage};
use ingot_ir::{Binary, Bucket, DType, Function, Module, Node, Op, Target, Type, Value, e4m3};

use crate::{Fired, Rule, Variant};

/// A main loop's tiles would be too narrow if fewer of a weight's rows shared their scales.
const LEAST_BLOCK_HEIGHT: usize = 16;

pub fn settle(
    module: &Module,
    bucket: Bucket,
    target: &Target,
    variant: Variant,
    fired: &mut Fired,
) -> Module {
    let multiplies_fp8 = target.multiplies_fp8() && variant.allows(Rule::MultiplyInFp8);
    module.map(|function| {
        let settled = function.rebuild(|new, _, node| {
            let Some(Quantised { exact, codes, scale }) = Quantised::input_of(new, &node) else {
                return new.keep(node);
            };
            let weight = node.operands[1];
            let pays = multiplies_fp8 && bucket.rows(node.ty.rows) > MAX_PROLOGUE_ROWS;
            if pays && new[weight].ty.dtype == DType::E4M3 && new[scale].ty.cols == 1 {
                fired.insert(Rule::MultiplyInFp8);
                let product = new.push(Op::Linear, &[codes, weight], node.ty);
                new.push(Op::Binary(Binary::Mul), &[product, scale], node.ty)
            } else if pays && target.multiplies_fp8_blocks() && blocks_line_up(new, scale, weight) {
                fired.insert(Rule::MultiplyInFp8);
                let input = new.push(
                    Op::Dequantise { group: e4m3::GROUP, height: 1 },
                    &[codes, scale],
                    new[exact].ty,
                );
                new.push(Op::Linear, &[input, weight], node.ty)
            } else {
                fired.insert(Rule::WidenWeights);
                new.push(Op::Linear, &[exact, weight], node.ty)
            }
        });
        settled.without_dead_code()
    })
}

/// Whether the weight is FP8 in blocks, and each row of the input has a scale for the same columns as each block.
fn blocks_line_up(function: &Function, scales: Value, weight: Value) -> bool {
    let Storage { codes, group, height, .. } = function.storage(weight);
    let (scales, Type { dtype, cols, .. }) = (function[scales].ty, function[codes].ty);
    (dtype, group, cols) == (DType::E4M3, e4m3::GROUP, scales.cols * group)
        && height.is_multiple_of(LEAST_BLOCK_HEIGHT)
        && scales.is_activation()
        && scales.dtype == DType::F32
}

/// An activation that goes through FP8.
struct Quantised {
    exact: Value,
    codes: Value,
    scale: Value,
}

impl Quantised {
    fn input_of(function: &Function, linear: &Node) -> Option<Self> {
        let operands = |value: Value, op: Binary| match function[value].operands[..] {
            [x, scale] if function[value].op == Op::Binary(op) => Some((x, scale)),
            _ => None,
        };
        let &input = linear.operands.first().filter(|_| linear.op == Op::Linear)?;
        let (codes, scale) = operands(input, Binary::Mul)?;
        let (exact, divisor) = operands(codes, Binary::Quantise)?;
        // An unscaled product would overflow f16.
        let is_safe = linear.ty.dtype != DType::F16 || function[linear.operands[1]].ty.dtype != DType::E4M3;
        let undoes = divisor == scale && function[exact].ty == function[input].ty;
        (is_safe && undoes && function[codes].ty.dtype == DType::E4M3).then_some(Self { exact, codes, scale })
    }
}
