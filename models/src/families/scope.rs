//! The building blocks that families share, under the names that checkpoints give their weights.

use std::fmt::Display;

use ingot_ir::trace::Rotation;
use ingot_ir::{Tensor, Tracer};

use crate::Config;

/// A module of the checkpoint, such as `model.layers.0.mlp`.
pub struct Scope<'t> {
    tracer: &'t Tracer,
    config: &'t Config,
    path: String,
}

impl<'t> Scope<'t> {
    pub fn new(tracer: &'t Tracer, config: &'t Config, path: &str) -> Self {
        Self { tracer, config, path: path.to_owned() }
    }

    pub fn at(&self, child: impl Display) -> Self {
        Self { path: format!("{}.{child}", self.path), ..*self }
    }

    pub fn rms_norm(&self, x: Tensor<'t>) -> Tensor<'t> {
        x.rms_norm(self.tensor("weight", 1, x.ty().cols), self.config.rms_norm_eps)
    }

    pub fn rms_norm_each_head(&self, x: Tensor<'t>) -> Tensor<'t> {
        x.rms_norm(self.tensor("weight", 1, self.config.head_dim), self.config.rms_norm_eps)
    }

    pub fn queries_keys_values(&self, x: Tensor<'t>) -> [Tensor<'t>; 3] {
        let Config { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = *self.config;
        [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)]
            .map(|(name, heads)| self.at(name).linear(x, heads * head_dim, self.config.attention_bias))
    }

    /// Rotates queries and keys, attends, and projects the result back to the hidden size.
    pub fn attend(&self, [q, k, v]: [Tensor<'t>; 3], rotation: Rotation<'t>) -> Tensor<'t> {
        let Config { hidden_size, head_dim, attention_bias, .. } = *self.config;
        let [q, k] = [q, k].map(|heads| heads.rope(rotation, head_dim));
        let attended = q.attend(k, v, head_dim, (head_dim as f32).sqrt().recip());
        self.at("o_proj").linear(attended, hidden_size, attention_bias)
    }

    pub fn gated_mlp(&self, x: Tensor<'t>) -> Tensor<'t> {
        let Config { hidden_size, intermediate_size, mlp_bias, .. } = *self.config;
        let [gate, up] =
            ["gate_proj", "up_proj"].map(|name| self.at(name).linear(x, intermediate_size, mlp_bias));
        self.at("down_proj").linear(gate.silu() * up, hidden_size, mlp_bias)
    }

    fn linear(&self, x: Tensor<'t>, width: usize, has_bias: bool) -> Tensor<'t> {
        let product = x.linear(self.tensor("weight", width, x.ty().cols));
        if has_bias { product + self.tensor("bias", 1, width) } else { product }
    }

    fn tensor(&self, name: &str, rows: usize, cols: usize) -> Tensor<'t> {
        self.tracer.weight(&self.at(name).path, rows, cols)
    }
}
