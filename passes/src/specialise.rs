//! Binds a module to a bucket, and uses what that bucket guarantees.

use ingot_ir::{Bucket, DType, Function, Module, Op, Phase, Rows, Unary};

use crate::{Fired, Rule};

pub fn run(module: &Module, bucket: Bucket, fired: &mut Fired) -> Module {
    let specialised = match bucket.phase {
        Phase::Decode => module.map(|function| keep_all_rows(function, fired)),
        Phase::Mixed => module.clone(),
    };
    Module { bucket: Some(bucket), ..specialised }
}

/// Makes outputs and tokens one extent, so that the head can fuse with the last layer.
fn keep_all_rows(old: &Function, fired: &mut Fired) -> Function {
    let rebuilt = old.rebuild(|new, value, mut node| {
        if node.ty.rows != Rows::Outputs || node.ty.dtype == DType::I32 {
            return new.keep(node);
        }
        node.ty.rows = Rows::Tokens;
        if node.op != Op::Gather {
            return new.keep(node);
        }
        fired.insert(Rule::KeepAllRows);
        let table = node.operands[0];
        if old.results.contains(&value) { new.push(Op::Unary(Unary::Cast), &[table], node.ty) } else { table }
    });
    rebuilt.without_dead_code()
}
