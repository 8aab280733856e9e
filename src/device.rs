//! Opens the device that a model runs on, and starts a plan there.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Plan, Target};
use ingot_models::Weights;
use ingot_runtime::artifact::Header;
use ingot_runtime::cpu::CpuExecutor;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot_runtime::inspect::Inspect;
use ingot_runtime::step::PoolOptions;

use crate::timing::timed;
use crate::{Device, ModelOptions};

/// A GPU, or else the CPU.
pub struct Opened {
    pub gpu: Option<Gpu>,
    pub launch: LaunchOptions,
}

impl Opened {
    /// The device that the options ask for, and that suits the artifact if there is one.
    pub fn new(options: &ModelOptions, artifact: Option<&Header>) -> Result<Self> {
        let launch = LaunchOptions {
            graphs: !options.enforce_eager,
            overlap: !options.no_dependent_launch,
            settles: false,
        };
        Ok(Self { gpu: open_gpu(options.device, artifact)?, launch })
    }

    pub fn target(&self) -> Result<Target> {
        self.gpu.as_ref().map_or(Ok(Target::CPU), Gpu::target)
    }

    pub fn start(
        &self,
        plan: Plan,
        code: Option<DeviceCode>,
        weights: &Arc<Weights>,
        pool: PoolOptions,
    ) -> Result<Box<dyn Inspect>> {
        let Some(gpu) = &self.gpu else {
            return Ok(Box::new(CpuExecutor::new(plan, weights.clone(), pool)?));
        };
        let code = code.context("the artifact has no GPU kernels")?;
        Ok(Box::new(CudaExecutor::new(gpu.clone(), &plan, &code, weights, pool, self.launch)?))
    }
}

/// `None` means the CPU.
fn open_gpu(device: Device, artifact: Option<&Header>) -> Result<Option<Gpu>> {
    let open = || timed("opened the GPU", Gpu::open);
    let compiled_for = artifact.map(|header| header.settings.target.parse::<Target>()).transpose()?;
    match (device, compiled_for) {
        (Device::Cpu, _) | (Device::Auto, Some(Target { sm: None, .. })) => Ok(None),
        (Device::Auto, None) if !Gpu::is_present() => {
            tracing::info!("there is no GPU, so the model runs on the CPU");
            Ok(None)
        }
        (_, None) => open().map(Some).context("cannot use a GPU (--device cpu needs none)"),
        (Device::Cuda, Some(Target { sm: None, .. })) => {
            bail!("the artifact's target is cpu; for --device cuda, compile it with a GPU's --target")
        }
        (_, Some(wanted)) => {
            let gpu = open().with_context(|| {
                format!("the artifact's target is {wanted}, so it needs that GPU or --device cpu")
            })?;
            let actual = gpu.target()?;
            ensure!(
                actual.sm == wanted.sm,
                "the artifact's target is {wanted}, but this GPU is {actual}; compile it with --target {actual}"
            );
            Ok(Some(gpu))
        }
    }
}
