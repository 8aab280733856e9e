//! Settles how a bucket multiplies FP8 weights by activations that the model quantises.
//!
//! Tensor cores multiply two FP8 matrices at twice the rate. Where there are none that do, or so few rows that
//! only the weights' bytes cost time, the activations stay as they are and the main loop widens the weights.
//! That is the more exact, and leaves a norm free to fuse.

use ingot_ir::fused::MAX_PROLOGUE_ROWS;
use ingot_ir::{Binary, Bucket, DType, Function, Module, Node, Op, Value};

use crate::{Fired, Rule};

pub fn settle(module: &Module, bucket: Bucket, multiplies_fp8: bool, fired: &mut Fired) -> Module {
    module.map(|function| {
        let settled = function.rebuild(|new, _, node| {
            let Some(Quantised { exact, codes, scale }) = Quantised::input_of(new, &node) else {
                return new.keep(node);
            };
            let weight = node.operands[1];
            let has_many_rows = bucket.rows(node.ty.rows) > MAX_PROLOGUE_ROWS;
            if multiplies_fp8 && has_many_rows && new[weight].ty.dtype == DType::E4M3 {
                fired.insert(Rule::MultiplyInFp8);
                let product = new.push(Op::Linear, &[codes, weight], node.ty);
                new.push(Op::Binary(Binary::Mul), &[product, scale], node.ty)
            } else {
                fired.insert(Rule::WidenWeights);
                new.push(Op::Linear, &[exact, weight], node.ty)
            }
        });
        settled.without_dead_code()
    })
}

/// An activation that goes through FP8 with one scale for each row.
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
        let is_fp8_by_row = function[codes].ty.dtype == DType::E4M3 && function[scale].ty.cols == 1;
        (is_safe && undoes && is_fp8_by_row).then_some(Self { exact, codes, scale })
    }
}
