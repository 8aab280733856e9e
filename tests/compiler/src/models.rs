//! Small models, defined here with nothing but the tracing API.

use ingot_ir::trace::Rotation;
use ingot_ir::{DType, Module, Tensor, Tracer};

pub const VOCABULARY: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// RMS norms, rotary positions and a gated activation.
    Gated,
    /// The same, with a norm on each head of the queries and keys.
    HeadNorms,
    /// Layer norms, biases, learned positions, one projection for Q, K and V, and GELU.
    Biased,
}

#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    pub style: Style,
    pub layers: usize,
    pub hidden: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head: usize,
}

impl Decoder {
    pub const STYLES: [Style; 3] = [Style::Gated, Style::HeadNorms, Style::Biased];

    pub fn small(style: Style) -> Self {
        let head = if style == Style::HeadNorms { 128 } else { 64 };
        Self { style, layers: 2, hidden: 256, inner: 448, heads: 6, kv_heads: 2, head }
    }

    /// The widths of an 8B model.
    pub fn large(style: Style, layers: usize) -> Self {
        Self { style, layers, hidden: 4096, inner: 14336, heads: 32, kv_heads: 8, head: 128 }
    }

    pub fn trace(&self, dtype: DType) -> Module {
        let model = Tracer::new(dtype);
        let table = model.weight("embed", VOCABULARY, self.hidden);
        let rotation = rotation(&model, self.head / 2);
        let mut x = table.gather(model.token_ids());
        if self.style == Style::Biased {
            x = x + model.weight("positions", 1024, self.hidden).gather(model.positions());
        }
        for index in 0..self.layers {
            x = model.layer(|| self.layer(&model, &index.to_string(), x, rotation));
        }
        model.finish(self.norm(&model, "norm", x.output_rows()).logits(table)).unwrap()
    }

    fn layer<'t>(&self, model: &'t Tracer, layer: &str, x: Tensor<'t>, rotation: Rotation<'t>) -> Tensor<'t> {
        let named = |name: &str| format!("{layer}.{name}");
        let project = |name: &str, x: Tensor<'t>, cols: usize| {
            let product = x.linear(model.weight(&named(name), cols, x.ty().cols));
            if self.style == Style::Biased {
                product + model.weight(&named(&format!("{name}.bias")), 1, cols) * 0.1
            } else {
                product
            }
        };
        let (q_cols, kv_cols) = (self.heads * self.head, self.kv_heads * self.head);

        let h = self.norm(model, &named("attention_norm"), x);
        let [q, k, v] = if self.style == Style::Biased {
            let all = project("qkv", h, q_cols + 2 * kv_cols);
            [all.slice(0, q_cols), all.slice(q_cols, kv_cols), all.slice(q_cols + kv_cols, kv_cols)]
        } else {
            let rotated = |name: &str, cols| {
                let mut x = project(name, h, cols);
                if self.style == Style::HeadNorms {
                    x = x.rms_norm(model.weight(&named(&format!("{name}.norm")), 1, self.head), 1e-6);
                }
                x.rope(rotation, self.head)
            };
            [rotated("q", q_cols), rotated("k", kv_cols), project("v", h, kv_cols)]
        };
        let x = x + project("o", q.attend(k, v, self.head, (self.head as f32).powf(-0.5)), self.hidden);

        let h = self.norm(model, &named("mlp_norm"), x);
        let up = project("up", h, self.inner);
        let active =
            if self.style == Style::Biased { up.gelu() } else { project("gate", h, self.inner).silu() * up };
        x + project("down", active, self.hidden)
    }

    fn norm<'t>(&self, model: &'t Tracer, name: &str, x: Tensor<'t>) -> Tensor<'t> {
        let vector = |name: &str| model.weight(name, 1, self.hidden);
        match self.style {
            Style::Biased => x.layer_norm(vector(name), vector(&format!("{name}.bias")) * 0.1, 1e-5),
            _ => x.rms_norm(vector(name), 1e-5),
        }
    }
}

pub fn rotation(model: &Tracer, angles: usize) -> Rotation<'_> {
    model.rotation(&Vec::from_iter((0..angles).map(|index| 1e4f32.powf(-(index as f32) / angles as f32))))
}
