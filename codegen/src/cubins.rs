//! Compiles generated sources to cubins: in parallel, each distinct one once, and with no GPU.

use std::collections::HashMap;

use anyhow::{Context, Result};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Plan, Target};
use itertools::Itertools;
use rayon::prelude::*;

use crate::assemble::{BEST, Generated, generate};
use crate::elf;
use crate::nvrtc::{Compiled, Nvrtc};

pub fn compile(plan: &Plan, target: &Target, nvrtc: &Nvrtc) -> Result<DeviceCode> {
    compile_as(plan, target, target.sm.context("the CPU needs no device code")?, nvrtc)
}

/// Builds the kernels of `target` for a card of compute capability `sm`, so that one card can test another's.
pub fn compile_as(plan: &Plan, target: &Target, sm: u32, nvrtc: &Nvrtc) -> Result<DeviceCode> {
    Ok(Builder::new(nvrtc, sm).build(vec![generate(plan, target, BEST)?])?.remove(0))
}

/// A source whose first line starts with this is compiled with the option that follows.
pub(crate) const OPTIONS: &str = "// nvrtc ";

/// Remembers what it has compiled.
pub struct Builder<'a> {
    nvrtc: &'a Nvrtc,
    sm: u32,
    wants_reports: bool,
    compiled: HashMap<String, Compiled>,
}

impl<'a> Builder<'a> {
    pub fn new(nvrtc: &'a Nvrtc, sm: u32) -> Self {
        Self { nvrtc, sm, wants_reports: false, compiled: HashMap::new() }
    }

    /// Makes sure of each [`Self::report`], at the price of compiling what NVRTC has in its own cache.
    pub fn with_reports(self) -> Self {
        Self { wants_reports: true, ..self }
    }

    pub fn build(&mut self, all: Vec<Generated>) -> Result<Vec<DeviceCode>> {
        let sources = all.iter().flat_map(|generated| &generated.sources).unique();
        let new = sources.filter(|source| !self.compiled.contains_key(*source)).collect_vec();
        let compile = |source: &String| Ok((source.clone(), self.compile(source)?));
        let compiled: Vec<_> = new.into_par_iter().with_max_len(1).map(compile).collect::<Result<_>>()?;
        self.compiled.extend(compiled);

        let link = |Generated { sources, mut code }| {
            for launch in code.schedules.iter_mut().flat_map(|it| it.kernels.values_mut()).flatten() {
                launch.registers = elf::registers(&self.compiled[&sources[launch.cubin]].cubin);
            }
            let cubins = sources.iter().map(|source| self.compiled[source].cubin.clone()).collect();
            DeviceCode { cubins, ..code }
        };
        Ok(all.into_iter().map(link).collect())
    }

    /// ptxas's report of a built source's registers, shared memory and spills, if reports were asked for.
    pub fn report(&self, source: &str) -> Option<&str> {
        self.wants_reports.then_some(&self.compiled.get(source)?.log)
    }

    fn compile(&self, source: &str) -> Result<Compiled> {
        // wgmma exists only in the variant that later cards do not inherit.
        let architecture =
            format!("--gpu-architecture=sm_{}{}", self.sm, if self.sm == 90 { "a" } else { "" });
        let options =
            [&architecture, "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"];
        let own = source.lines().next().and_then(|line| line.strip_prefix(OPTIONS));
        let uncached = (self.wants_reports && self.nvrtc.has_cache()).then_some("--no-cache");
        let options = options.into_iter().chain(own).chain(uncached).map(String::from).collect_vec();
        self.nvrtc.compile(source, ingot_kernels::HEADERS, &options)
    }
}
