//! Seeded random models: chains of arbitrary ops that keep their values near 1, around a residual stream.

use std::cell::{Cell, RefCell};
use std::num::NonZero;

use fastrand::Rng;
use ingot_ir::{Binary, DType, Module, Reduce, Tensor, Tracer, Unary};

use crate::models::{VOCABULARY, rotation};

/// The same seed gives the same model in every type.
pub fn model(seed: u64, dtype: DType) -> Module {
    let mut rng = Rng::with_seed(seed);
    let hidden = rng.choice([72, 128, 192, 256]).unwrap();
    let tracer = Tracer::new(dtype);
    let dice = Dice { model: &tracer, dtype, rng: RefCell::new(rng), weights: Cell::new(0) };
    let table = dice.weight(VOCABULARY, hidden);
    let mut x = table.gather(tracer.token_ids()) * (hidden as f32).sqrt();
    for _ in 0..dice.pick([1, 2]) {
        let layer_seed = dice.rng.borrow_mut().u64(..);
        for _ in 0..dice.pick([1, 2]) {
            dice.rng.borrow_mut().seed(layer_seed);
            x = tracer.layer(|| x + dice.project(dice.chain(x), hidden) * 0.5);
        }
    }
    let head = if dice.pick([true, false]) { table } else { dice.weight(VOCABULARY - 1, hidden) };
    tracer.finish(dice.norm(x.output_rows(), hidden).logits(head)).unwrap()
}

struct Dice<'t> {
    model: &'t Tracer,
    dtype: DType,
    rng: RefCell<Rng>,
    weights: Cell<usize>,
}

impl<'t> Dice<'t> {
    fn pick<T, const N: usize>(&self, options: [T; N]) -> T {
        self.rng.borrow_mut().choice(options).unwrap()
    }

    fn divisor(&self, cols: usize, options: &[usize]) -> usize {
        let divisors = Vec::from_iter(options.iter().copied().filter(|&option| cols.is_multiple_of(option)));
        self.rng.borrow_mut().choice(divisors).unwrap_or(cols)
    }

    fn weight(&self, rows: usize, cols: usize) -> Tensor<'t> {
        self.model.weight(&format!("w{}", self.weights.replace(self.weights.get() + 1)), rows, cols)
    }

    fn project(&self, x: Tensor<'t>, cols: usize) -> Tensor<'t> {
        x.cast(self.dtype).linear(self.weight(cols, x.ty().cols))
    }

    fn width(&self) -> usize {
        self.pick([40, 64, 96, 128, 256, 320])
    }

    fn chain(&self, x: Tensor<'t>) -> Tensor<'t> {
        let x = if self.pick([true, true, false]) { self.norm(x, x.ty().cols) } else { x };
        (0..self.pick([1, 2, 3])).fold(x, |x, _| match self.pick([0, 1, 2, 3, 4]) {
            0 => self.row_ops(self.project(x, self.width())),
            1 => {
                let cols = self.width();
                self.row_ops(self.project(x, cols)).unary(Unary::Tanh) * self.row_ops(self.project(x, cols))
            }
            2 => {
                let (cols, start) = (self.width(), self.pick([0, 3, 8]));
                let both = self.pointwise(self.project(x, 2 * cols + 8));
                self.row_ops(both.slice(start, cols).binary(Binary::Max, both.slice(start + cols, cols)))
            }
            3 => self.attention(x),
            _ => self.row_ops(x),
        })
    }

    fn attention(&self, x: Tensor<'t>) -> Tensor<'t> {
        let (head, kv_heads, group) = (self.pick([64, 128]), self.pick([1, 2]), self.pick([1, 3, 4, 10]));
        let [q, k, v] = [group * kv_heads, kv_heads, kv_heads].map(|heads| {
            let projected = self.project(x, heads * head);
            match self.pick([0, 1, 2, 3]) {
                0 => projected,
                1 => self.rope(projected, head),
                2 => self.rope(self.norm(projected, head), head),
                _ => self.row_ops(projected),
            }
            .cast(self.dtype)
        });
        let window = NonZero::new(self.pick([0, 0, 3, 40]));
        let attended = q.attend_within(window, k, v, head, (head as f32).powf(-0.5));
        if self.pick([true, false]) { self.pointwise(attended) } else { attended }
    }

    fn row_ops(&self, x: Tensor<'t>) -> Tensor<'t> {
        let cols = x.ty().cols;
        (0..self.pick([0, 1, 2])).fold(x, |x, _| match self.pick([0, 1, 2, 3, 4]) {
            0 => self.norm(x, self.divisor(cols, &[8, 16, 20, 64, cols])),
            1 => self.rope(x, self.divisor(cols, &[8, 40, 64, 96])),
            2 => {
                x - x.reduce(self.pick([Reduce::Mean, Reduce::Peak]), self.divisor(cols, &[2, 5, 32, cols]))
                    * 0.5
            }
            _ => self.pointwise(x),
        })
    }

    fn rope(&self, x: Tensor<'t>, head: usize) -> Tensor<'t> {
        x.rope(rotation(self.model, head / self.pick([2, 2, 4])), head)
    }

    fn norm(&self, x: Tensor<'t>, group: usize) -> Tensor<'t> {
        let gain = self.weight(1, group);
        match self.pick([0, 1, 2, 3]) {
            0 => x.layer_norm(gain, self.weight(1, group) - 1.0, 0.1),
            1 => x.rms_norm(gain * 0.5 + 0.5, 0.1),
            _ => x.rms_norm(gain, 0.1),
        }
    }

    fn pointwise(&self, x: Tensor<'t>) -> Tensor<'t> {
        let cols = x.ty().cols;
        match self.pick([0, 1, 2, 3, 4, 5, 6, 7]) {
            0 => x.silu(),
            1 => x.gelu() * 1.0,
            2 => self.weight(1, self.divisor(cols, &[1, 4, cols])) * x,
            3 => x.unary(Unary::Sin) + x.unary(Unary::Sin) * x.unary(Unary::Cos),
            4 => x / (x.unary(Unary::Neg).unary(Unary::Tanh).unary(Unary::Exp) + 0.5),
            5 => x * (self.model.constant(0.25) + 0.5),
            6 => [x.unary(Unary::Exp), x.relu()][1],
            _ => x + (self.model.positions() * 0.1).unary(Unary::Sin),
        }
    }
}
