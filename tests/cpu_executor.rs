//! The CPU executor against the interpreter, driven step by step as the scheduler drives it.

use std::sync::Arc;

use ingot_ir::interpret::{self, Interpreter, Matrix, random_matrix, relative_error};
use ingot_ir::plan::{PAGE_TOKENS, Place};
use ingot_ir::{Bucket, DType, Module, Plan, Target, Tracer, Type};
use ingot_models::Weights;
use ingot_passes::Options;
use ingot_runtime::cpu::CpuExecutor;
use ingot_runtime::step::{Executor, Output, PoolOptions, Step, Token};

const VOCABULARY: usize = 101;
const CONTEXT: usize = 4 * PAGE_TOKENS;
const PAGES: [[u32; 4]; 3] = [[7, 2, 11, 4], [0, 9, 5, 10], [8, 1, 6, 3]];
const MIXED: usize = 0;
const DECODE: usize = 1;

/// Two layers with grouped queries, normed heads, partial RoPE, learned positions and tied embeddings.
fn model(dtype: DType) -> Module {
    let (hidden, head, inner) = (64, 64, 96);
    let model = Tracer::new(dtype);
    let embeddings = model.weight("embed", VOCABULARY, hidden);
    let rotation = model.rotation(&Vec::from_iter((0..16).map(|pair| 0.6f32.powi(pair))));
    let positions = model.weight("positions", CONTEXT, hidden).gather(model.positions());
    let mut x = embeddings.gather(model.token_ids()) + positions;
    for layer in 0..2 {
        let weight = |name: &str, rows, cols| model.weight(&format!("{layer}.{name}"), rows, cols);
        x = model.layer(|| {
            let h = x.rms_norm(weight("norm", 1, hidden), 1e-5);
            let [q, k, v] = [("q", 4), ("k", 2), ("v", 2)]
                .map(|(name, heads)| h.linear(weight(name, heads * head, hidden)));
            let [q, k] = [q, k].map(|t| t.rms_norm(weight("head_norm", 1, head), 1e-5).rope(rotation, head));
            let x = x + q.attend(k, v, head, 0.125).linear(weight("o", hidden, 4 * head));
            let h = x.rms_norm(weight("mlp_norm", 1, hidden), 1e-5);
            let [gate, up] = ["gate", "up"].map(|name| h.linear(weight(name, inner, hidden)));
            x + (gate.silu() * up).linear(weight("down", hidden, inner))
        });
    }
    model.finish(x.rms_norm(model.weight("norm", 1, hidden), 1e-5).output_rows().logits(embeddings)).unwrap()
}

fn weight(name: &str, ty: Type) -> Matrix {
    random_matrix(name, ty, 0)
}

fn plan(dtype: DType, target: Target, rewrite: bool) -> Plan {
    compile(&model(dtype), target, rewrite)
}

fn compile(model: &Module, target: Target, rewrite: bool) -> Plan {
    let buckets = vec![Bucket::mixed(256, 4), Bucket::decode(4)];
    let off = if rewrite { &[][..] } else { &[ingot_passes::Pass::Rewrite] };
    ingot_passes::compile_without(model, &Options::new(target, buckets), off, &|_, _| {}).unwrap()
}

fn executor(plan: Plan) -> anyhow::Result<CpuExecutor> {
    let bytes = Some(12 * plan.page_bytes());
    let pool = PoolOptions { context: CONTEXT, bytes, gpu_memory_utilization: 0.9, poison: true };
    CpuExecutor::new(plan, Arc::new(Weights::from_fn(weight)), pool)
}

/// Some tokens of one sequence, the last of which may be an output.
struct Run {
    sequence: usize,
    position: usize,
    len: usize,
    is_output: bool,
}

fn run(sequence: usize, positions: std::ops::Range<usize>, is_output: bool) -> Run {
    Run { sequence, position: positions.start, len: positions.len(), is_output }
}

/// The same step for the executor and for the interpreter.
fn step(bucket: usize, runs: &[Run]) -> (Step, Vec<interpret::Token>) {
    let (mut step, mut tokens) = (Step { bucket, ..Step::default() }, Vec::new());
    for &Run { sequence, position, len, is_output } in runs {
        let (first_row, end) = (tokens.len(), position + len);
        tokens.extend((position..end).map(|position| {
            let id = ((position * 7 + sequence * 13) % VOCABULARY) as u32;
            interpret::Token { id, sequence, position, is_output: is_output && position + 1 == end }
        }));
        let ids = tokens[first_row..].iter().map(|token| Token::Known(token.id));
        step.push_chunk(ids, position, &PAGES[sequence][..end.div_ceil(PAGE_TOKENS)]);
        step.outputs.extend(is_output.then(|| Output { row: tokens.len() - 1, ..Output::default() }));
    }
    (step, tokens)
}

fn logits(executor: &mut CpuExecutor, step: &Step) -> Matrix {
    executor.launch(step).unwrap();
    assert_eq!(executor.finish().unwrap().len(), step.outputs.len());
    executor.logits().unwrap()
}

#[test]
fn chunked_prefill_and_decode_match_the_interpreter() {
    let steps = [
        step(MIXED, &[run(0, 0..70, false)]),
        step(MIXED, &[run(1, 0..63, true), run(0, 70..215, true), run(2, 0..1, true)]),
        step(DECODE, &[run(2, 1..2, true), run(1, 63..64, true), run(0, 215..216, true)]),
        step(DECODE, &[run(1, 64..65, true)]),
        step(MIXED, &[run(0, 216..217, true), run(2, 2..40, false), run(1, 65..70, true)]),
    ];
    for (dtype, bound) in [(DType::F32, 1e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)] {
        let mut interpreter = Interpreter::new(&model(dtype), weight);
        let expected = steps.each_ref().map(|(_, tokens)| interpreter.step(tokens).remove(0));
        for (target, rewrite) in [(Target::CPU, false), (Target::CPU, true), ("sm_90".parse().unwrap(), true)]
        {
            let mut executor = executor(plan(dtype, target, rewrite)).unwrap();
            for (index, ((step, _), expected)) in steps.iter().zip(&expected).enumerate() {
                let error = relative_error(&logits(&mut executor, step), expected);
                assert!(error < bound, "step {index} of the {dtype} plan for {target} is off by {error}");
            }
        }
    }
}

/// Columns that line up with no panel, slices that cut through heads and groups, and a single cached head.
fn awkward_model(dtype: DType) -> Module {
    let (hidden, head, inner) = (75, 20, 333);
    let model = Tracer::new(dtype);
    let embeddings = model.weight("embed", VOCABULARY, hidden);
    let rotation = model.rotation(&Vec::from_iter((0..10).map(|pair| 0.5f32.powi(pair))));
    let x = embeddings.gather(model.token_ids());
    let [q, k, v] = [("q", 7), ("k", 1), ("v", 1)]
        .map(|(name, heads)| x.linear(model.weight(name, heads * head, hidden)));
    let attended = q.rope(rotation, head).attend(k.rope(rotation, head), v, head, 0.2);
    let x = x + (attended * model.weight("head_gain", 1, head)).slice(33, hidden);
    let wide = x.linear(model.weight("wide", 2 * inner, hidden)) * model.weight("repeated", 1, 37);
    let h = wide.slice(0, inner).silu() * wide.slice(inner, inner);
    let x = x + (h.linear(model.weight("down", 90, inner)) * model.weight("gain", 1, 9)).slice(4, hidden);
    model.finish(x.rms_norm(model.weight("norm", 1, hidden), 1e-5).output_rows().logits(embeddings)).unwrap()
}

#[test]
fn epilogues_of_awkward_shapes_match_the_interpreter() {
    let steps =
        [step(MIXED, &[run(0, 0..131, true), run(1, 0..70, true)]), step(DECODE, &[run(0, 131..132, true)])];
    for (dtype, bound) in [(DType::F32, 1e-5), (DType::BF16, 3e-2)] {
        let model = awkward_model(dtype);
        let mut interpreter = Interpreter::new(&model, weight);
        let mut executor = executor(compile(&model, Target::CPU, true)).unwrap();
        for (step, tokens) in &steps {
            let error = relative_error(&logits(&mut executor, step), &interpreter.step(tokens).remove(0));
            assert!(error < bound, "the {dtype} plan is off by {error}");
        }
    }
}

#[test]
fn neither_chunking_nor_neighbours_change_a_bit() {
    let mut executor = executor(plan(DType::F32, Target::CPU, false)).unwrap();
    let alone = logits(&mut executor, &step(MIXED, &[run(0, 0..200, true)]).0);
    logits(&mut executor, &step(MIXED, &[run(1, 0..9, true), run(0, 0..61, false)]).0);
    logits(&mut executor, &step(MIXED, &[run(0, 61..199, false)]).0);
    let batched = logits(&mut executor, &step(DECODE, &[run(1, 9..10, true), run(0, 199..200, true)]).0);
    assert_eq!(alone[0], batched[1]);
}

#[test]
fn a_step_launched_ahead_reads_the_tokens_sampled_before_it() {
    let (mut first, mut first_tokens) = step(MIXED, &[run(0, 0..5, true), run(1, 0..3, true)]);
    let (mut second, mut second_tokens) = step(DECODE, &[run(1, 3..4, true), run(0, 5..6, true)]);
    first.outputs[0].forced = Some(99);
    second.tokens = vec![Token::Sampled { output: 1 }, Token::Sampled { output: 0 }];
    let mut executor = executor(plan(DType::F32, Target::CPU, true)).unwrap();
    executor.launch(&first).unwrap();
    executor.launch(&second).unwrap();
    let sampled = executor.finish().unwrap();
    executor.finish().unwrap();

    (second_tokens[0].id, second_tokens[1].id) = (sampled[1].token.unwrap(), 99);
    first_tokens.extend(second_tokens);
    let expected = Interpreter::new(&model(DType::F32), weight).step(&first_tokens).remove(0);
    assert!(relative_error(&executor.logits().unwrap(), &expected[2..].to_vec()) < 1e-5);
}

#[test]
fn malformed_steps_are_refused() {
    let mut executor = executor(plan(DType::F32, Target::CPU, true)).unwrap();
    let (good, _) = step(MIXED, &[run(0, 0..5, true), run(1, 0..3, true)]);
    let damages: [fn(&mut Step); 9] = [
        |step| step.bucket = DECODE,
        |step| step.tokens[0] = Token::Known(VOCABULARY as u32),
        |step| step.tokens[0] = Token::Sampled { output: 0 },
        |step| step.pages[0] = 12,
        |step| step.pages[0] = step.pages[1],
        |step| step.chunks[1].position = PAGE_TOKENS,
        |step| step.chunks.truncate(1),
        |step| step.outputs[0].row = 8,
        |step| step.outputs[0].mask = Some(0),
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let mut step = good.clone();
        damage(&mut step);
        assert!(executor.launch(&step).is_err(), "damage {index} went unnoticed");
    }
    assert_eq!(logits(&mut executor, &good).len(), 2);
}

#[test]
fn damaged_plans_are_refused() {
    let good = plan(DType::F32, Target::CPU, true);
    let damages: [fn(&mut Plan); 4] = [
        |plan| plan.arena_bytes /= 2,
        |plan| plan.caches[0].heads += 1,
        |plan| plan.weights.clear(),
        |plan| {
            let places = plan.schedules[0].calls.iter_mut();
            let places = places.flat_map(|call| call.arguments.iter_mut().chain(&mut call.results));
            places
                .filter(|place| matches!(place, Place::Arena(_)))
                .for_each(|place| *place = Place::Arena(0));
        },
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let mut plan = good.clone();
        damage(&mut plan);
        assert!(executor(plan).is_err(), "damage {index} went unnoticed");
    }
}
