//! Seeded random models: chains of arbitrary ops that keep their values near 1, around a residual stream.

use std::cell::{Cell, RefCell};
use std::num::NonZero;

use fastrand::Rng;
use ingot_ir::{Binary, DType, Module, Reduce, Tensor, Tracer, Unary, e2m1};

use crate::models::{VOCABULARY, rotation};

/// From this seed on, some weights, activations and caches are quantised, and there are mixtures of experts.
pub const QUANTISED: u64 = 100;
/// From this seed on, each layer also has an attention, and some activations go through NVFP4.
pub const NVFP4: u64 = 200;

/// The same seed gives the same model in every type.
pub fn model(seed: u64, dtype: DType) -> Module {
    let mut rng = Rng::with_seed(seed);
    let hidden = rng.choice([72, 128, 192, 256]).unwrap();
    let tracer = Tracer::new(dtype);
    let dice = Dice {
        model: &tracer,
        dtype,
        is_quantised: seed >= QUANTISED,
        has_nvfp4: seed >= NVFP4,
        rng: RefCell::new(rng),
        weights: Cell::new(0),
    };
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
    is_quantised: bool,
    has_nvfp4: bool,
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
        self.weight_in(self.dtype, "w", rows, cols)
    }

    fn weight_in(&self, dtype: DType, kind: &str, rows: usize, cols: usize) -> Tensor<'t> {
        self.model.weight_in(
            dtype,
            &format!("{kind}{}", self.weights.replace(self.weights.get() + 1)),
            rows,
            cols,
        )
    }

    fn project(&self, x: Tensor<'t>, cols: usize) -> Tensor<'t> {
        let (x, depth) = (x.cast(self.dtype), x.ty().cols);
        if !self.is_quantised || !depth.is_multiple_of(32) {
            return x.linear(self.weight(cols, depth));
        }
        let fp8 = |x: Tensor<'t>| {
            let product = if self.dtype == DType::F16 { DType::F32 } else { self.dtype };
            let scales = self.weight_in(DType::F32, "w", 1, self.pick([1, cols]));
            (x.linear_to(product, self.weight_in(DType::E4M3, "w", cols, depth)) * scales).cast(self.dtype)
        };
        // In f32 these models are the exact reference, so nothing else is quantised there.
        let through_fp8 = |scale| if self.dtype == DType::F32 { x } else { x.through_fp8(scale) };
        match self.pick([0, 1, 2, 3, 4, 5, 6]) {
            0 => fp8(x),
            1 => fp8(through_fp8(self.weight_in(DType::F32, "w", 1, 1) * 0.1)),
            2 => fp8(through_fp8(x.fp8_scale())),
            3 if cols.max(depth) <= 512 => self.mixture(x, cols),
            4 => {
                let order = Vec::from_iter((0..depth).map(|col| (col * 7 % depth) as f32));
                x.permute(self.model.table(&order)).linear(self.grouped(cols, depth))
            }
            _ => x.linear(self.grouped(cols, depth)),
        }
    }

    fn grouped(&self, rows: usize, cols: usize) -> Tensor<'t> {
        let (group, dtype) = (self.pick([32, 128]), self.pick([DType::E4M3, DType::U4, DType::U4]));
        let factor = |kind| self.weight_in(self.dtype, kind, rows, cols.div_ceil(group));
        let scales = factor(if dtype == DType::U4 { "scales" } else { "w" });
        let zeros = (dtype == DType::U4 && self.pick([true, false])).then(|| factor("zeros"));
        self.weight_in(dtype, "w", rows, cols).dequantise(group, scales, zeros)
    }

    /// Tokens look their scores up, so that they choose the same experts in every type.
    fn mixture(&self, x: Tensor<'t>, cols: usize) -> Tensor<'t> {
        let (count, top) = self.pick([(2, 1), (3, 3), (6, 2), (33, 3)]);
        let routes = self
            .weight(VOCABULARY, count)
            .gather(self.model.token_ids())
            .route(top, self.pick([true, false]));
        let (inner, is_plain) = (self.pick([32, 96]), self.pick([true, false]));
        let project = |x: Tensor<'t>, rows: usize, cols| {
            let weight =
                if is_plain { self.weight(count * rows, cols) } else { self.grouped(count * rows, cols) };
            x.cast(self.dtype).experts(weight, count, routes)
        };
        let [gate, up] = [(); 2].map(|()| project(x, inner, x.ty().cols));
        project(self.row_ops(gate).silu() * up, cols, inner).mix(routes)
    }

    fn width(&self) -> usize {
        self.pick([40, 64, 96, 128, 256, 320])
    }

    fn chain(&self, x: Tensor<'t>) -> Tensor<'t> {
        let x = if self.pick([true, true, false]) { self.norm(x, x.ty().cols) } else { x };
        if self.has_nvfp4 {
            return self.through_nvfp4(self.attention(self.through_nvfp4(self.row_ops(x))));
        }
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
        let (head, kv_heads, group) =
            (self.pick([64, 64, 80, 96, 128, 128, 256]), self.pick([1, 2]), self.pick([1, 3, 4, 10]));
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
        let has_fp8_cache = self.is_quantised && self.pick([true, false]) && self.dtype != DType::F32;
        let [k, v] = [k, v].map(|x| if has_fp8_cache { x.cast(DType::E4M3) } else { x });
        let window = NonZero::new(self.pick([0, 0, 3, 40]));
        let attended = q.attend_within(window, k, v, head, (head as f32).powf(-0.5));
        if self.pick([true, false]) { self.pointwise(attended) } else { attended }
    }

    /// What follows a slice or a norm of whole rows is often another kernel, so the codes are stored.
    fn through_nvfp4(&self, x: Tensor<'t>) -> Tensor<'t> {
        let (cols, scale) = (x.ty().cols, self.weight_in(DType::F32, "w", 1, 1) * 0.1);
        if !cols.is_multiple_of(e2m1::GROUP) {
            return x;
        }
        let x = x.cast(self.dtype);
        let x = if self.dtype == DType::F32 { x } else { x.through_nvfp4(scale) };
        match self.pick([0, 1, 2, 3]) {
            0 => x,
            1 => x.slice(self.pick([3, 8]), cols - 8),
            _ => x - x.reduce(Reduce::Peak, cols) * 0.1,
        }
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
