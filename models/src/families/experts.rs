//! A layer that sends each token to a few of many gated MLPs.

use anyhow::{Result, ensure};
use ingot_ir::Tensor;

use crate::config::{MAX_COUNT, MAX_EXTENT};
use crate::{Config, Scope};

/// The shape of a mixture of experts.
#[derive(Clone, Copy)]
pub struct Mixture {
    pub experts: usize,
    /// How many each token goes to.
    pub top: usize,
    /// Whether the chosen ones' shares add up to one.
    pub normalise: bool,
    /// An expert's intermediate size.
    pub width: usize,
    /// What an expert calls its gate, up and down projections.
    pub projections: [&'static str; 3],
}

impl Mixture {
    /// With the keys and names that most families use.
    pub fn read(config: &Config) -> Result<Self> {
        let fields = &config.fields;
        ensure!(
            !config.quantisation.scatters(),
            "experts cannot have scattered groups (`desc_act` or `actorder`)"
        );
        let key = if fields.get::<usize>("num_local_experts")?.is_some() {
            "num_local_experts"
        } else {
            "num_experts"
        };
        let (experts, top) = (fields.count(key, MAX_COUNT)?, fields.count("num_experts_per_tok", MAX_COUNT)?);
        ensure!(top <= experts, "`num_experts_per_tok` is {top}, but there are only {experts} experts");
        Ok(Self {
            experts,
            top,
            normalise: fields.flag("norm_topk_prob")?,
            width: fields.count_or("moe_intermediate_size", MAX_EXTENT, config.intermediate_size)?,
            projections: ["gate_proj", "up_proj", "down_proj"],
        })
    }
}

impl<'t> Scope<'t> {
    /// Routes by this module's `gate`, among its numbered `experts`.
    pub fn mixture(&self, x: Tensor<'t>, mixture: Mixture) -> Tensor<'t> {
        let Mixture { experts, top, normalise, width, projections: [gate, up, down] } = mixture;
        let hidden = x.ty().cols;
        let routes = x.logits(self.at("gate").weight(experts, hidden)).route(top, normalise);
        let project = |name, x: Tensor<'t>, rows: usize, cols| {
            let weight =
                self.at("experts").each_of(experts).at(name).matrix([experts * rows, cols], x.ty().dtype);
            x.experts(weight, experts, routes)
        };
        let [gate, up] = [gate, up].map(|name| project(name, x, width, hidden));
        project(down, self.config.hidden_act.apply(gate) * up, hidden, width).mix(routes)
    }
}
