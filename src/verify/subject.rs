//! What there is to verify: a model, an artifact, or a module of kernels.

use std::sync::Arc;

use anyhow::Result;
use ingot_codegen::Nvrtc;
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Module, Plan};
use ingot_models::Weights;

use crate::device::Opened;
use crate::load::Prepared;
use crate::{ModelOptions, cache_dir};

/// The longest sequence of a module, which has no config to say.
const MODULE_CONTEXT: usize = 1 << 16;

pub struct Subject {
    pub plan: Plan,
    pub(super) code: Option<DeviceCode>,
    /// The model before any pass, if there is one.
    pub(super) traced: Option<Module>,
    pub weights: Arc<Weights>,
    pub(super) device: Opened,
    /// The most tokens in a sequence.
    pub(super) context: usize,
}

impl Subject {
    /// Exactly what would be served with these options.
    pub fn from_model(options: &ModelOptions) -> Result<Self> {
        let Prepared { device, artifact, config, weights, pool, .. } = Prepared::new(options)?;
        Ok(Self {
            traced: Some(config.trace(artifact.header.settings.dtype)?),
            code: artifact.code.filter(|_| device.gpu.is_some()),
            plan: artifact.plan,
            context: pool.context,
            weights,
            device,
        })
    }

    /// A fused module, such as a reproducer, with random weights. Of the options, only the device's count.
    pub fn from_module(fused: Module, options: &ModelOptions) -> Result<Self> {
        let device = Opened::new(options, None)?;
        let target = device.target()?;
        let plan = ingot_passes::lower(fused, &target)?;
        let compile = |_| ingot_codegen::compile(&plan, &target, &Nvrtc::find(&cache_dir())?);
        let code = target.sm.map(compile).transpose()?;
        Ok(Self {
            plan,
            code,
            traced: None,
            weights: Arc::new(Weights::dummy()),
            device,
            context: MODULE_CONTEXT,
        })
    }
}
