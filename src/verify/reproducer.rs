//! Wraps one kernel in the least model that runs it, with random operands.

use ingot_ir::fused::Routing;
use ingot_ir::plan::{Call, Place, Source};
use ingot_ir::{Binary, Bucket, DType, Function, Input, Module, Op, Plan, Rows, Type, Unary, Value};
use itertools::Itertools;

const MOST_TOKENS: usize = 64;

/// The call's kernel is `@f0`.
pub fn module(plan: &Plan, bucket: Bucket, call: &Call) -> Module {
    let kernel = &plan.kernels[call.kernel];
    let module = Module { bucket: Some(bucket), functions: vec![kernel.clone()], ..Module::default() };
    let mut builder = Builder { module, vocabulary: plan.vocabulary.min(MOST_TOKENS) };
    let operand = |(param, &place)| builder.operand(plan, kernel, param, place);
    let arguments = kernel.params().zip(&call.arguments).map(operand).collect_vec();

    let main = &mut builder.module.main;
    let first = main.push(Op::Call(0), &arguments, kernel[kernel.results[0]].ty);
    for (index, &result) in kernel.results.iter().enumerate().skip(1) {
        main.push(Op::Result(index), &[first], kernel[result].ty);
    }
    // A plan must end in logits, although these have nothing to do with the kernel.
    let logits = builder.random(Type::new(DType::F32, Rows::Outputs, builder.vocabulary));
    builder.module.main.results = vec![logits];
    builder.module
}

struct Builder {
    module: Module,
    vocabulary: usize,
}

impl Builder {
    fn operand(&mut self, plan: &Plan, kernel: &Function, param: Value, place: Place) -> Value {
        let ty = kernel[param].ty;
        match place {
            Place::Arena(_) => match kernel.anchor().and_then(|anchor| kernel.routing(anchor)) {
                Some(Routing { experts, slots, routes, .. }) if routes == param => {
                    let (scores, route) = (
                        self.random(Type { cols: experts, ..ty }),
                        Op::Route { top: slots, normalise: true },
                    );
                    self.call(&[scores], |function, params| function.push(route, params, ty))
                }
                _ => self.random(ty),
            },
            Place::Input(input) => self.leaf(Op::Input(input), ty),
            Place::Weight(index) => match &plan.weights[index].source {
                Source::Table(values) => self.leaf(Op::Table(values.clone()), ty),
                Source::Stack(parts) => {
                    self.leaf(Op::Weight(parts.iter().map(|part| &part.name).join("-"), None), ty)
                }
            },
            Place::Cache(index) => {
                let cache = self.leaf(Op::Cache(index), ty);
                if kernel.users(param).any(|user| matches!(kernel[user].op, Op::Append { .. })) {
                    return cache;
                }
                let rows = self.random(Type { rows: Rows::Tokens, ..ty });
                let head = plan.caches[index].head_size;
                self.call(&[cache, rows], |append, params| append.push(Op::Append { head }, params, ty))
            }
        }
    }

    /// Rows that each token looks up, with unit variance.
    fn random(&mut self, ty: Type) -> Value {
        let table_type = Type::new(DType::BF16, Rows::Fixed(self.vocabulary), ty.cols);
        let table = self.leaf(Op::Weight(format!("random{}", self.module.functions.len()), None), table_type);
        let ids = self.leaf(Op::Input(Input::TokenIds), Input::TokenIds.ty());
        let per_token = Type { rows: Rows::Tokens, ..ty };
        let rows = self.call(&[table, ids], |function, params| {
            let rows = function.push(Op::Gather, params, Type { rows: Rows::Tokens, ..table_type });
            let gain = function.push(Op::Const((ty.cols as f32).sqrt().into()), &[], Type::SCALAR);
            let scaled = function.push(Op::Binary(Binary::Mul), &[rows, gain], per_token);
            // An f32 operand may be a mean of squares or a scale, and so must be positive.
            if ty.dtype == DType::F32 {
                function.push(Op::Unary(Unary::Exp), &[scaled], per_token)
            } else {
                scaled
            }
        });
        if ty.rows == Rows::Tokens {
            return rows;
        }
        let outputs = self.leaf(Op::Input(Input::OutputRows), Input::OutputRows.ty());
        self.call(&[rows, outputs], |function, params| function.push(Op::Gather, params, ty))
    }

    fn leaf(&mut self, op: Op, ty: Type) -> Value {
        self.module.main.push(op, &[], ty)
    }

    /// Adds a kernel, whose result `body` computes from its parameters, and calls it.
    fn call(&mut self, arguments: &[Value], body: impl FnOnce(&mut Function, &[Value]) -> Value) -> Value {
        let (Module { functions, main, .. }, mut function) = (&mut self.module, Function::default());
        let params =
            arguments.iter().map(|&argument| function.push(Op::Param, &[], main[argument].ty)).collect_vec();
        let result = body(&mut function, &params);
        function.results = vec![result];
        let call = main.push(Op::Call(functions.len()), arguments, function[result].ty);
        functions.push(function);
        call
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::{Subject, VerifyOptions};
    use crate::{Device, ModelOptions};

    fn every_kernel_has_a_sound_reproducer(device: Device) {
        let mut options = ModelOptions { device, ..ModelOptions::new("tests/fixtures/tiny-qwen3") };
        (options.compile.max_num_batched_tokens, options.compile.max_num_seqs) = (Some(16), Some(1));
        let plan = Subject::from_model(&options).unwrap().plan;
        for schedule in &plan.schedules {
            for call in schedule.calls.iter().unique_by(|call| call.kernel) {
                let text = module(&plan, schedule.bucket, call).to_string();
                let subject = Subject::from_module(text.parse().expect(&text), &options).expect(&text);
                let report =
                    subject.verify(VerifyOptions { context: Some(3), ..Default::default() }).expect(&text);
                assert!(
                    report.fault.is_none() && subject.plan.kernels.contains(&plan.kernels[call.kernel]),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn reproducers_run_on_the_cpu() {
        every_kernel_has_a_sound_reproducer(Device::Cpu);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn reproducers_run_on_a_gpu() {
        every_kernel_has_a_sound_reproducer(Device::Cuda);
    }
}
