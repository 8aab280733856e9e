//! Spares the rows that yield no logits the matmuls that follow the last attention.

use std::collections::HashMap;

use ingot_ir::{Bucket, DType, Function, Input, Module, Node, Op, Rows, Target, Type, Unary, Value};

use crate::{Fired, Rule};

pub fn run(module: &Module, bucket: Bucket, target: &Target, fired: &mut Fired) -> Module {
    // With fewer rows than this, a matmul takes about as long as reading its weights does.
    let pays = bucket.tokens as f64 >= 2.0 * target.flops / target.bandwidth;
    let has =
        |function: &Function, wanted: fn(&Op) -> bool| function.nodes().any(|(_, node)| wanted(&node.op));
    if !pays || !has(&module.main, |op| *op == Op::Input(Input::OutputRows)) {
        return module.clone();
    }
    let last_layer = module.main.values().rfind(|&value| matches!(module.main[value].op, Op::Call(_)));
    let (main, _) = module.inlined_where(|call| Some(call) == last_layer);
    if !has(&main, |op| matches!(op, Op::Attention { .. })) {
        return module.clone();
    }
    Module { main: pick_rows_early(&main, fired), ..module.clone() }
}

/// Gives each matmul that only outputs need, and all that follows from it, a twin with just their rows.
fn pick_rows_early(old: &Function, fired: &mut Fired) -> Function {
    let mixes_rows = |&value: &Value| matches!(old[value].op, Op::Attention { .. } | Op::Call(_));
    let for_all_rows = old.ancestors(&Vec::from_iter(old.values().filter(mixes_rows)));
    let mut twins = Twins::default();
    let rebuilt = old.rebuild(|new, value, node| {
        if node.op == Op::Gather && node.ty.rows == Rows::Outputs {
            return twins.of(new, node.operands[0]);
        }
        let whole = new.keep(node.clone());
        let follows_matmul =
            node.op.is_matmul() || node.operands.iter().any(|it| twins.replacing.contains_key(it));
        if follows_matmul && node.ty.rows == Rows::Tokens && !for_all_rows.contains(&value) {
            fired.insert(Rule::PickRowsEarly);
            let twin = twins.recompute(new, whole);
            twins.replacing.insert(whole, twin);
        }
        whole
    });
    rebuilt.without_dead_code()
}

/// For values with a row for each token, those with the outputs' rows.
#[derive(Default)]
struct Twins {
    /// Of the values that no longer need all their rows.
    replacing: HashMap<Value, Value>,
    /// Of the rest.
    picked: HashMap<Value, Value>,
    rows: Option<Value>,
}

impl Twins {
    fn of(&mut self, function: &mut Function, value: Value) -> Value {
        let Node { op, ty, .. } = function[value].clone();
        if ty.rows != Rows::Tokens {
            return value;
        }
        if let Some(&twin) = self.replacing.get(&value).or(self.picked.get(&value)) {
            return twin;
        }
        let twin = match (op, ty.dtype) {
            // A matmul must read these directly.
            (Op::Route { .. } | Op::Dequantise { .. }, _) => self.recompute(function, value),
            // These cannot be gathered, and whatever reads them reads f32 too.
            (_, DType::I32 | DType::E2M1) => {
                let wide = function.push(Op::Unary(Unary::Cast), &[value], Type { dtype: DType::F32, ..ty });
                self.of(function, wide)
            }
            _ => {
                let input = Input::OutputRows;
                let rows = *self.rows.get_or_insert_with(|| function.push(Op::Input(input), &[], input.ty()));
                function.push(Op::Gather, &[value, rows], Type { rows: Rows::Outputs, ..ty })
            }
        };
        self.picked.insert(value, twin);
        twin
    }

    fn recompute(&mut self, function: &mut Function, value: Value) -> Value {
        let Node { op, operands, ty } = function[value].clone();
        let operands = Vec::from_iter(operands.into_iter().map(|operand| self.of(function, operand)));
        function.push(op, &operands, Type { rows: Rows::Outputs, ..ty })
    }
}
