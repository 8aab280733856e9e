//! Drives an executor or the interpreter through the same steps, and compares their logits.

use std::collections::HashMap;
use std::sync::Arc;

use ingot_ir::interpret::{self, Interpreter, Matrix, random_matrix, relative_error};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, DType, Module, Phase, Plan, Type, e4m3};
use ingot_models::Weights;
use ingot_runtime::cpu::CpuExecutor;
use ingot_runtime::step::{Executor, Output, PoolOptions, Step, Token};

use crate::models::VOCABULARY;

/// Each step's chunks, as a sequence and how many tokens it brings.
pub struct Script {
    pub steps: Vec<Vec<(usize, usize)>>,
    /// The token at a position of a sequence.
    pub token: fn(usize, usize) -> u32,
    /// The sequences that start with the pages of sequence 0, and with how many. The interpreter has none.
    pub forks: HashMap<usize, usize>,
}

impl Script {
    pub fn new(steps: Vec<Vec<(usize, usize)>>) -> Self {
        Self {
            steps,
            forks: HashMap::new(),
            token: |sequence, position| {
                ((sequence * 31 + position * position * 7 + position) % VOCABULARY) as u32
            },
        }
    }

    /// Prefill in chunks that cross pages, a mixed step, and decodes that need padding.
    pub fn short() -> Self {
        Self::new(vec![
            vec![(0, 5), (1, 3)],
            vec![(0, 66), (1, 1), (2, 9), (3, 1), (4, 2)],
            vec![(0, 1)],
            vec![(2, 1), (0, 1), (1, 1)],
            (0..19).map(|sequence| (sequence, 1)).collect(),
        ])
    }

    pub fn short_buckets() -> Vec<Bucket> {
        vec![
            Bucket::decode(1),
            Bucket::decode(4),
            Bucket::decode(32),
            Bucket::mixed(8, 8),
            Bucket::mixed(2048, 16),
        ]
    }

    /// Every chunk's last token is an output, and so is one in every 37 positions.
    pub fn tokens(&self) -> Vec<Vec<interpret::Token>> {
        let mut lengths: HashMap<usize, usize> =
            self.forks.iter().map(|(&fork, pages)| (fork, pages * PAGE_TOKENS)).collect();
        let mut chunk = |&(sequence, count): &(usize, usize)| {
            let length = lengths.entry(sequence).or_default();
            *length += count;
            let (end, token) = (*length, self.token);
            (end - count..end).map(move |position| {
                let is_output = position + 1 == end || position % 37 == 3;
                interpret::Token { id: token(sequence, position), sequence, position, is_output }
            })
        };
        self.steps.iter().map(|chunks| chunks.iter().flat_map(&mut chunk).collect()).collect()
    }

    pub fn interpret(&self, module: &Module, weights: impl Fn(&str, Type) -> Matrix) -> Matrix {
        let mut interpreter = Interpreter::new(module, weights);
        self.tokens().iter().flat_map(|tokens| interpreter.step(tokens).remove(0)).collect()
    }

    /// Hands out pages from the end of the pool backwards, so that no sequence's are in order.
    pub fn run(&self, executor: &mut dyn Executor) -> Matrix {
        let mut free_pages = 0..executor.capacity().pages as u32;
        let mut tables: HashMap<usize, Vec<u32>> = HashMap::new();
        let mut logits = Matrix::new();
        for tokens in self.tokens() {
            let mut step = Step::default();
            for chunk in tokens.chunk_by(|a, b| a.sequence == b.sequence) {
                let inherited = self
                    .forks
                    .get(&chunk[0].sequence)
                    .map_or(Vec::new(), |&pages| tables[&0][..pages].to_vec());
                let (table, position) =
                    (tables.entry(chunk[0].sequence).or_insert(inherited), chunk[0].position);
                table.resize_with((position + chunk.len()).div_ceil(PAGE_TOKENS), || {
                    free_pages.next_back().unwrap()
                });
                step.push_chunk(chunk.iter().map(|token| Token::Known(token.id)), position, table);
            }
            let rows = (0..tokens.len()).filter(|&row| tokens[row].is_output);
            step.outputs = rows.map(|row| Output { row, ..Output::default() }).collect();
            let fits = |bucket: &Bucket| {
                let suits_phase = bucket.phase == Phase::Mixed || step.chunks.len() == tokens.len();
                suits_phase && tokens.len() <= bucket.tokens && step.outputs.len() <= bucket.outputs
            };
            step.bucket = executor.capacity().buckets.iter().position(fits).expect("a bucket fits each step");
            executor.launch(&step).unwrap();
            executor.finish().unwrap();
            logits.extend(executor.logits().unwrap());
        }
        logits
    }

    pub fn run_on_cpu(&self, plan: Plan, weights: Weights) -> Matrix {
        self.run(&mut CpuExecutor::new(plan.clone(), Arc::new(weights), pool(&plan)).unwrap())
    }
}

/// A pool filled with NaN.
pub fn pool(plan: &Plan) -> PoolOptions {
    PoolOptions {
        context: 16384,
        bytes: Some(600 * plan.page_bytes().max(1)),
        gpu_memory_utilization: 0.9,
        poison: true,
    }
}

/// The same values whatever plain type they are asked for in. Scales named `blocks` repeat down each block.
pub fn weight(name: &str, ty: Type) -> Matrix {
    if !ty.dtype.is_plain_float() {
        return random_matrix(name, ty, 0);
    }
    let mut matrix = random_matrix(name, Type { dtype: DType::BF16, ..ty }, 0);
    matrix.iter_mut().flatten().for_each(|x| *x = DType::F16.round(*x));
    let height = if name.ends_with("blocks") { e4m3::GROUP } else { 1 };
    (0..matrix.len()).map(|row| matrix[row - row % height].clone()).collect()
}

pub fn weights() -> Weights {
    Weights::from_fn(weight)
}

/// Logits of a model in f32, and in a narrower type with nothing fused or rewritten.
pub struct Reference {
    pub exact: Matrix,
    pub rounded: Matrix,
}

impl Reference {
    pub fn interpreted(script: &Script, trace: impl Fn(DType) -> Module, dtype: DType) -> Self {
        let logits = |dtype| script.interpret(&trace(dtype), weight);
        Self { exact: logits(DType::F32), rounded: logits(dtype) }
    }

    /// `actual` may be 1.5 times as far from the exact logits as rounding alone takes them, and 3 times in
    /// its worst row. The floor is for f32, where only the order of sums differs.
    pub fn check(&self, actual: &Matrix, case: &str) {
        const FLOOR: f64 = 2e-5;
        let worst_row = |logits: &Matrix| {
            let errors = logits
                .iter()
                .zip(&self.exact)
                .map(|(a, b)| relative_error(&vec![a.clone()], &vec![b.clone()]));
            errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
        };
        let ((row, worst), (_, allowed_worst)) = (worst_row(actual), worst_row(&self.rounded));
        let (overall, allowed) =
            (relative_error(actual, &self.exact), relative_error(&self.rounded, &self.exact));
        assert!(
            overall <= 1.5 * allowed + FLOOR && worst <= 3.0 * allowed_worst + FLOOR,
            "{case}: the error is {overall:.2e} against {allowed:.2e}, and {worst:.2e} in row {row} against {allowed_worst:.2e}"
        );
    }
}
