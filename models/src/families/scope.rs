//! The building blocks that families share, under the names that checkpoints give their weights.

use std::fmt::Display;
use std::num::NonZero;

use ingot_ir::trace::Rotation;
use ingot_ir::{Binary, DType, Tensor, Tracer};

use crate::weights::stacked;
use crate::{Config, View};

/// A module of the checkpoint, such as `model.layers.0.mlp`.
pub struct Scope<'t> {
    pub tracer: &'t Tracer,
    pub config: &'t Config,
    /// Empty, or ends in a dot.
    prefix: String,
}

/// How one layer attends.
#[derive(Clone, Copy)]
pub struct Attention<'t> {
    pub rotation: Option<Rotation<'t>>,
    pub window: Option<NonZero<u32>>,
    pub scale: f32,
    pub head_dim: usize,
    pub fp8_cache: bool,
}

impl<'t> Attention<'t> {
    /// Without rotation or a window.
    pub fn plain(config: &Config) -> Self {
        let (head_dim, fp8_cache) = (config.head_dim, config.quantisation.fp8_cache);
        Self { rotation: None, window: None, scale: (head_dim as f32).sqrt().recip(), head_dim, fp8_cache }
    }

    pub fn attend(self, [q, k, v]: [Tensor<'t>; 3]) -> Tensor<'t> {
        let [q, k] = [q, k].map(|x| self.rotation.map_or(x, |rotation| x.rope(rotation, self.head_dim)));
        let [k, v] = [k, v].map(|x| if self.fp8_cache { x.cast(DType::E4M3) } else { x });
        q.attend_within(self.window, k, v, self.head_dim, self.scale)
    }
}

/// What any architecture needs.
impl<'t> Scope<'t> {
    pub(crate) fn root(tracer: &'t Tracer, config: &'t Config) -> Self {
        Self { tracer, config, prefix: String::new() }
    }

    pub fn at(&self, child: impl Display) -> Self {
        Self { prefix: format!("{}{child}.", self.prefix), ..*self }
    }

    /// This many numbered children at once. Each of their tensors is all of theirs, stacked.
    pub(super) fn each_of(&self, count: usize) -> Self {
        self.at(stacked::children(count))
    }

    /// The number of a layer.
    pub fn number(&self) -> Option<usize> {
        self.name().rsplit('.').next()?.parse().ok()
    }

    pub(super) fn name(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    /// A view of one of this module's tensors, in this type and with these rows and columns.
    pub(super) fn tensor(
        &self,
        name: &str,
        view: View,
        dtype: DType,
        [rows, cols]: [usize; 2],
    ) -> Tensor<'t> {
        self.tracer.weight_in(dtype, &view.of(&format!("{}{name}", self.prefix)), rows, cols)
    }

    /// This module's `weight`. A vector has one row.
    pub fn weight(&self, rows: usize, cols: usize) -> Tensor<'t> {
        self.weight_as(View::Whole, rows, cols)
    }

    /// [`Self::weight`], rearranged as it loads. The shape is that of the result.
    pub fn weight_as(&self, view: View, rows: usize, cols: usize) -> Tensor<'t> {
        self.tracer.weight(&view.of(&format!("{}weight", self.prefix)), rows, cols)
    }

    pub fn bias(&self, cols: usize) -> Tensor<'t> {
        self.tracer.weight(&format!("{}bias", self.prefix), 1, cols)
    }

    pub fn rms_norm(&self, x: Tensor<'t>) -> Tensor<'t> {
        x.rms_norm(self.weight(1, x.ty().cols), self.config.norm_eps)
    }

    pub fn rms_norm_each_head(&self, x: Tensor<'t>) -> Tensor<'t> {
        x.rms_norm(self.weight(1, self.config.head_dim), self.config.norm_eps)
    }

    pub fn layer_norm(&self, x: Tensor<'t>) -> Tensor<'t> {
        x.layer_norm(self.weight(1, x.ty().cols), self.bias(x.ty().cols), self.config.norm_eps)
    }

    /// Passes `x` through this module's numbered children. `layer` gets each with its number.
    pub fn layers(
        &self,
        x: Tensor<'t>,
        layer: impl Fn(&Self, usize, Tensor<'t>) -> Tensor<'t>,
    ) -> Tensor<'t> {
        let indices = 0..self.config.num_hidden_layers;
        indices.fold(x, |x, index| self.tracer.layer(|| layer(&self.at(index), index, x)))
    }

    /// Applies `lm_head`, or the embeddings if the config ties the two.
    pub fn logits(&self, x: Tensor<'t>, embeddings: Tensor<'t>) -> Tensor<'t> {
        if self.config.tie_word_embeddings {
            x.logits(embeddings)
        } else {
            self.at("lm_head").linear_in_f32(x, self.config.vocab_size)
        }
    }

    /// Splits the result of one projection to queries, keys and values.
    pub fn split_heads(&self, qkv: Tensor<'t>) -> [Tensor<'t>; 3] {
        let [q, k, v] = self.qkv_widths();
        [qkv.slice(0, q), qkv.slice(q, k), qkv.slice(q + k, v)]
    }

    pub fn qkv_widths(&self) -> [usize; 3] {
        let Config { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = *self.config;
        [heads, kv_heads, kv_heads].map(|heads| heads * head_dim)
    }
}

/// The modules of Llama, whose names many families keep.
impl<'t> Scope<'t> {
    /// The whole model around this layer: embeddings, rotary layers, a last RMS norm and the head.
    pub fn decoder(&self, layer: impl Fn(&Self, Tensor<'t>, Attention<'t>) -> Tensor<'t>) -> Tensor<'t> {
        let model = self.at("model");
        let embeddings = model.at("embed_tokens").weight(self.config.vocab_size, self.config.hidden_size);
        let x = model.at("layers").rotary_layers(embeddings.gather(self.tracer.token_ids()), layer);
        self.logits(model.at("norm").rms_norm(x.output_rows()), embeddings)
    }

    /// [`Self::layers`], each with the rotation and window that the config gives it.
    pub fn rotary_layers(
        &self,
        x: Tensor<'t>,
        layer: impl Fn(&Self, Tensor<'t>, Attention<'t>) -> Tensor<'t>,
    ) -> Tensor<'t> {
        let Config { rope, sliding_rope, sliding_window, sliding_layers, .. } = self.config;
        let full = Attention { rotation: Some(rope.rotation(self.tracer)), ..Attention::plain(self.config) };
        let rotation = sliding_rope.as_ref().map(|rope| rope.rotation(self.tracer)).or(full.rotation);
        let sliding = Attention { rotation, window: *sliding_window, ..full };
        self.layers(x, |scope, index, x| {
            layer(scope, x, if sliding_layers.contains(&index) { sliding } else { full })
        })
    }

    pub fn queries_keys_values(&self, x: Tensor<'t>) -> [Tensor<'t>; 3] {
        let [q, k, v] = self.qkv_widths();
        self.linears(x, [("q_proj", q), ("k_proj", k), ("v_proj", v)], self.config.qkv_bias)
    }

    /// Attends, and projects the result back to the hidden size.
    pub fn attend(&self, qkv: [Tensor<'t>; 3], attention: Attention<'t>) -> Tensor<'t> {
        let attended =
            if attention.fp8_cache { self.attend_scaled(qkv, attention) } else { attention.attend(qkv) };
        self.at("o_proj").linear(attended, self.config.hidden_size, self.config.attention_bias)
    }

    /// Caches keys and values over the checkpoint's scales, and makes up for that in the queries and the result.
    fn attend_scaled(&self, [q, k, v]: [Tensor<'t>; 3], attention: Attention<'t>) -> Tensor<'t> {
        let [keys, values] =
            ["k_scale", "v_scale"].map(|name| self.tensor(name, View::CacheScale, DType::F32, [1, 1]));
        let apply = |x: Tensor<'t>, op, scale| x.in_f32(|x| x.binary(op, scale));
        let qkv = [apply(q, Binary::Mul, keys), apply(k, Binary::Div, keys), apply(v, Binary::Div, values)];
        apply(attention.attend(qkv), Binary::Mul, values)
    }

    pub fn gated_mlp(&self, x: Tensor<'t>) -> Tensor<'t> {
        let Config { hidden_size, intermediate_size, hidden_act, mlp_bias, .. } = *self.config;
        let [gate, up] =
            self.linears(x, ["gate_proj", "up_proj"].map(|name| (name, intermediate_size)), mlp_bias);
        self.at("down_proj").linear(hidden_act.apply(gate) * up, hidden_size, mlp_bias)
    }
}
