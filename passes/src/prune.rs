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
            node.op.is_matmul() || node.operands.iter().any(|it| twins.computed.contains_key(it));
        if follows_matmul && node.ty.rows == Rows::Tokens && !for_all_rows.contains(&value) {
            fired.insert(Rule::PickRowsEarly);
            let operands = Vec::from_iter(node.operands.iter().map(|&operand| twins.of(new, operand)));
            twins
                .computed
                .insert(whole, new.push(node.op, &operands, Type { rows: Rows::Outputs, ..node.ty }));
        }
        whole
    });
    rebuilt.without_dead_code()
}

/// For values with a row for each token, those with the outputs' rows.
#[derive(Default)]
struct Twins {
    computed: HashMap<Value, Value>,
    gathered: HashMap<Value, Value>,
    rows: Option<Value>,
}

impl Twins {
    fn of(&mut self, function: &mut Function, value: Value) -> Value {
        let ty = function[value].ty;
        if ty.rows != Rows::Tokens || self.computed.contains_key(&value) {
            return *self.computed.get(&value).unwrap_or(&value);
        }
        if function.is_rematerialised(value) {
            let Node { op, operands, .. } = function[value].clone();
            let operands = Vec::from_iter(operands.into_iter().map(|operand| self.of(function, operand)));
            return function.push(op, &operands, Type { rows: Rows::Outputs, ..ty });
        }
        let input = Input::OutputRows;
        let rows = *self.rows.get_or_insert_with(|| function.push(Op::Input(input), &[], input.ty()));
        *self.gathered.entry(value).or_insert_with(|| {
            // These cannot be gathered, and whatever reads them reads f32 too.
            let table = match ty.dtype {
                DType::I32 | DType::E2M1 => {
                    function.push(Op::Unary(Unary::Cast), &[value], Type { dtype: DType::F32, ..ty })
                }
                _ => value,
            };
            function.push(Op::Gather, &[table, rows], Type { rows: Rows::Outputs, ..function[table].ty })
        })
    }
}
