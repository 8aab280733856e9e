//! Binds each schedule's launches to addresses, and captures them.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;
use ingot_ir::Plan;
use ingot_ir::launch::{DeviceCode, Launch, ScheduleCode, TensorMap};
use ingot_ir::plan::{Call, PAGE_TOKENS, Place, Schedule};
use ingot_kernels::step as device;
use itertools::Itertools;

use super::driver::{self, Graph, Module};
use super::footprint::STEPS_IN_FLIGHT;
use super::link::{Link, Transfer};
use super::prefetch;
use super::residents::Residents;
use super::staging::Layout;

#[derive(Clone, Copy, Debug)]
pub struct LaunchOptions {
    /// Replay a captured graph for each step, instead of launching its kernels one by one.
    pub graphs: bool,
    /// Let each kernel start before its predecessor ends, where the target can. Results are the same bits.
    pub overlap: bool,
    /// Begin each step with the kernel that settles its lanes, as speculation needs.
    pub settles: bool,
}

impl Default for LaunchOptions {
    fn default() -> Self {
        Self { graphs: true, overlap: true, settles: false }
    }
}

/// Every bucket's step, ready to run.
pub struct Graphs {
    /// By bucket, and then by step buffer.
    steps: Vec<BoundStep>,
    modules: Vec<Module>,
    settle: Option<Launch>,
    overlap: bool,
    /// The kernels point into these.
    residents: Arc<Residents>,
    /// Dropped after the graphs that captured its collectives.
    link: Option<Link>,
}

struct BoundStep {
    addresses: device::Step,
    layout: Layout,
    launches: Vec<BoundLaunch>,
    graph: Option<Graph>,
}

struct BoundLaunch {
    launch: Launch,
    operands: Vec<u64>,
    maps: Vec<[u64; 16]>,
    /// The collectives that run just before it.
    transfers: Vec<Transfer>,
    upcoming: device::Upcoming,
}

impl Graphs {
    /// `code` must have been generated from `plan`, and `residents` allocated for both.
    pub fn new(
        plan: &Plan,
        code: &DeviceCode,
        residents: Arc<Residents>,
        link: Option<Link>,
        options: LaunchOptions,
        stream: &CudaStream,
    ) -> Result<Self> {
        let modules = code.cubins.iter().map(|cubin| Module::load(stream.context(), cubin));
        let modules = modules
            .collect::<Result<_>>()
            .context("cannot load the kernels; is the driver older than the NVRTC that built them?")?;
        let bind = |((schedule, code), buffer): ((&Schedule, &ScheduleCode), usize)| {
            let layout = Layout::new(schedule.bucket, code.attention);
            Binder { plan, schedule, code, residents: &residents, layout, buffer }.step()
        };
        let steps = plan
            .schedules
            .iter()
            .zip(&code.schedules)
            .cartesian_product(0..STEPS_IN_FLIGHT)
            .map(bind)
            .collect::<Result<_>>()?;
        let (settle, overlap) =
            (options.settles.then(|| code.settle.clone()), options.overlap && code.overlaps);
        let captures = options.graphs && link.as_ref().is_none_or(Link::can_be_captured);
        let mut graphs = Self { steps, modules, settle, overlap, residents, link };
        for index in (0..graphs.steps.len()).filter(|_| captures) {
            graphs.steps[index].graph =
                Some(Graph::capture(stream, || graphs.enqueue(&graphs.steps[index], stream))?);
        }
        Ok(graphs)
    }

    pub fn launch_count(&self, bucket: usize) -> usize {
        self.steps[bucket * STEPS_IN_FLIGHT].launches.len()
    }

    /// Enqueues the step that this step buffer describes.
    pub fn run(&self, bucket: usize, buffer: usize, stream: &CudaStream) -> Result<()> {
        self.enqueue(&self.steps[bucket * STEPS_IN_FLIGHT + buffer], stream)
    }

    pub fn settles(&self) -> bool {
        self.settle.is_some()
    }

    fn enqueue(&self, step: &BoundStep, stream: &CudaStream) -> Result<()> {
        if let Some(graph) = &step.graph {
            // SAFETY: `self` owns the modules and shares the memory that the graph was captured with.
            return unsafe { graph.launch(stream) };
        }
        if let Some(settle) = &self.settle {
            let launch = Launch { grid: [step.layout.bucket.outputs, 1], ..settle.clone() };
            let settling = step.addresses.header + step.layout.settling as u64;
            // SAFETY: that address is the kernel's one parameter, and `CudaExecutor::launch_settled` vouches for
            // what lies there.
            unsafe {
                self.modules[launch.cubin].launch(&launch, &[bytemuck::bytes_of(&settling)], false, stream)?
            };
        }
        for (index, bound) in step.launches.iter().enumerate() {
            let BoundLaunch { launch, operands, maps, transfers, upcoming } = bound;
            for transfer in transfers {
                let link = self.link.as_ref().context("a sharded plan needs a link to its other ranks")?;
                // SAFETY: `self` shares the residents that the plan was bound to.
                unsafe { link.enqueue(transfer, &self.residents, stream)? };
            }
            let began = step.addresses.began + 8 * index as u64;
            let addresses = device::Step { began, upcoming: *upcoming, ..step.addresses };
            let fixed = [bytemuck::bytes_of(&addresses), bytemuck::cast_slice(operands)];
            let parameters: Vec<&[u8]> =
                fixed.into_iter().chain(maps.iter().map(bytemuck::bytes_of)).collect();
            // Kernels read the step buffer before they wait, so the first must wait for its upload. Nor does
            // a collective take part in dependent launches.
            let overlap = self.overlap && index > 0 && transfers.is_empty();
            // SAFETY: the parameters are laid out as `Launch` says, and point into the residents.
            unsafe { self.modules[launch.cubin].launch(launch, &parameters, overlap, stream) }
                .with_context(|| format!("cannot launch {}", launch.entry))?;
        }
        Ok(())
    }
}

struct Binder<'a> {
    plan: &'a Plan,
    schedule: &'a Schedule,
    code: &'a ScheduleCode,
    residents: &'a Residents,
    layout: Layout,
    buffer: usize,
}

impl Binder<'_> {
    fn step(&self) -> Result<BoundStep> {
        let bind = |((launch, call), upcoming): ((&Launch, Option<&Call>), _)| match call {
            Some(call) => self.bind(launch, &[&call.arguments[..], &call.results[..]].concat(), upcoming),
            None => self.bind(launch, &[Place::Arena(self.schedule.logits)], upcoming),
        };
        let upcoming = prefetch::upcoming(self.plan, self.schedule, self.code, self.residents);
        let mut launches: Vec<_> =
            self.code.launches(self.schedule).zip(upcoming).map(bind).collect::<Result<_>>()?;
        // The preamble comes before every call, and sampling after.
        let mut next = 1;
        for call in &self.schedule.calls {
            if let Some(exchange) = self.plan.kernels[call.kernel].exchange() {
                launches[next].transfers.push(Transfer::new(exchange, call, self.schedule.bucket)?);
            }
            next += self.code.kernels[&call.kernel].len();
        }
        Ok(BoundStep {
            addresses: self.layout.addresses(self.residents.common_addresses(self.buffer)),
            layout: self.layout,
            launches,
            graph: None,
        })
    }

    fn bind(&self, launch: &Launch, places: &[Place], upcoming: device::Upcoming) -> Result<BoundLaunch> {
        let encode = |map: &TensorMap| {
            let place = places[map.operand];
            let rows = match (map.rows, place) {
                (Some(rows), _) => rows,
                (None, Place::Cache(index)) => {
                    self.residents.pages * self.plan.caches[index].heads * PAGE_TOKENS
                }
                (None, _) => bail!("only a cache has no size in the plan"),
            };
            driver::tensor_map(self.address(place), rows, map)
        };
        let maps = launch.maps.iter().map(encode).collect::<Result<_>>()?;
        Ok(BoundLaunch {
            launch: launch.clone(),
            operands: places.iter().map(|&place| self.address(place)).collect(),
            maps,
            transfers: Vec::new(),
            upcoming,
        })
    }

    fn address(&self, place: Place) -> u64 {
        match place {
            Place::Arena(offset) => self.residents.arena.address() + offset as u64,
            Place::Weight(index) => self.residents.weight(index),
            Place::Cache(index) => self.residents.cache(index),
            Place::Input(input) => {
                self.residents.step_buffers[self.buffer].address() + self.layout.input(input) as u64
            }
        }
    }
}
