//! The GPU's sampler against the CPU's, on the GPU's own logits.

use fastrand::Rng;
use ingot_codegen::BEST;
use ingot_ir::interpret::Matrix;
use ingot_ir::{Bucket, DType, Tracer, Type};
use ingot_models::Weights;
use ingot_runtime::cpu;
use ingot_runtime::cuda::LaunchOptions;
use ingot_runtime::step::{Chunk, Draw, Edit, Executor, Output, Sample, Step, Token};

use crate::gpu::{device_code, executor, targets};
use crate::plans::plan;
use crate::steps::weight;

/// This token's logits are NaN.
const BROKEN: u32 = 7;

fn broken_weight(name: &str, ty: Type) -> Matrix {
    let mut rows = weight(name, ty);
    if name == "embed" {
        rows[BROKEN as usize][0] = f32::NAN;
    }
    rows
}

fn plain_step(tokens: Vec<Token>) -> Step {
    let rows = 0..tokens.len();
    Step {
        bucket: usize::from(tokens.len() > 1),
        chunks: rows.clone().map(|row| Chunk { rows: row..row + 1, position: 0, pages: 0..1 }).collect(),
        outputs: rows.map(|row| Output { row, ..Output::default() }).collect(),
        pages: vec![0],
        tokens,
        ..Step::default()
    }
}

fn with_random_options(mut step: Step, vocabulary: usize, rng: &mut Rng) -> Step {
    for output in &mut step.outputs {
        output.draw = Draw {
            temperature: rng.choice([0.0, 0.5, 1.0, 2.0]).unwrap(),
            top_k: rng.choice([0, 0, 1, 20, 3000, u32::MAX]).unwrap(),
            top_p: rng.choice([1.0, 1.0, 0.95, 0.5, 1e-6]).unwrap(),
            min_p: rng.choice([0.0, 0.0, 0.1]).unwrap(),
            key: rng.u64(..),
        };
        output.logprobs = rng.choice([None, Some(0), Some(1), Some(20)]).unwrap();
        match rng.usize(0..5) {
            0 => output.forced = Some(rng.u32(0..vocabulary as u32)),
            1 => {
                let first = step.edits.len();
                let edit = |token| Edit { token, penalty: 1.3, bias: rng.f32() * 8.0 - 4.0 };
                step.edits.extend((0..vocabulary as u32).step_by(7).map(edit));
                output.edits = first..step.edits.len();
            }
            2 => {
                output.mask = Some(step.masks.len());
                step.masks.extend((0..vocabulary.div_ceil(32)).map(|_| rng.u32(..) & rng.u32(..)));
            }
            _ => {}
        }
    }
    step
}

fn assert_alike(actual: &Sample, expected: &Sample, output: &Output) {
    let parts = |sample: &Sample| {
        let logprobs = sample.logprobs.iter();
        let ids = logprobs
            .clone()
            .flat_map(|all| all.top.iter().map(|top| top.0).chain([all.rank]))
            .chain(sample.token);
        let values = logprobs.flat_map(|all| all.top.iter().map(|top| top.1).chain([all.chosen]));
        (Vec::from_iter(ids), Vec::from_iter(values))
    };
    let ((ids, values), (expected_ids, expected_values)) = (parts(actual), parts(expected));
    let are_close = values.iter().zip(expected_values).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(ids == expected_ids && are_close, "{output:?} gave {actual:?}, not {expected:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_draws_the_same_tokens_as_the_cpu() {
    let mut rng = Rng::with_seed(0);
    for vocabulary in [50_000, 1001] {
        let model = Tracer::new(DType::BF16);
        let x = model.weight("embed", vocabulary, 64).gather(model.token_ids()) * 24.0;
        let module = model.finish(x.output_rows().logits(model.weight("head", vocabulary, 64))).unwrap();
        let plan = plan(&module, targets()[0], vec![Bucket::decode(1), Bucket::decode(1024)]);
        let code = device_code(&plan, &targets()[0], BEST);
        let mut gpu = executor(&plan, &code, &Weights::from_fn(broken_weight), LaunchOptions::default());

        // This key gives token 0 the very worst noise, and the mask allows no other token.
        let mut unlucky =
            Step { masks: vec![0; vocabulary.div_ceil(32)], ..plain_step(vec![Token::Known(0)]) };
        unlucky.masks[0] = 1;
        unlucky.outputs[0].mask = Some(0);
        unlucky.outputs[0].draw =
            Draw { temperature: 1.0, top_p: 0.5, key: 0xcf9a_04af_fa6b_adc0, ..Draw::default() };
        gpu.launch(&unlucky).unwrap();
        assert_eq!(gpu.finish().unwrap()[0].token, Some(0));

        for rows in [1, 1, 1, 9, 40, 600] {
            let known = |row| Token::Known(if row == 3 { BROKEN } else { rng.u32(0..vocabulary as u32) });
            let plain = plain_step((0..rows).map(known).collect());
            gpu.launch(&plain).and_then(|_| gpu.finish()).unwrap();
            let logits = gpu.logits().unwrap();

            // The second step is launched before the first has said what its tokens are.
            let step = with_random_options(plain, vocabulary, &mut rng);
            gpu.launch(&step).unwrap();
            gpu.launch(&plain_step((0..rows).rev().map(|output| Token::Sampled { output }).collect()))
                .unwrap();
            let (samples, following) = (gpu.finish().unwrap(), gpu.finish().unwrap());
            for (output, sample) in step.outputs.iter().zip(&samples) {
                assert_alike(sample, &cpu::sample(&logits[output.row], output, &step), output);
            }
            assert!(samples.get(3).is_none_or(|sample| sample.token.is_none()));
            gpu.launch(&plain_step(
                samples.iter().rev().map(|sample| Token::Known(sample.token.unwrap_or(0))).collect(),
            ))
            .unwrap();
            assert_eq!(gpu.finish().unwrap(), following);
        }
    }
}
