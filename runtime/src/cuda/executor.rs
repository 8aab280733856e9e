//! Keeps up to two steps in flight on one stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaEvent, CudaStream};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Phase, Plan};
use ingot_kernels::speculation::{Lane, Settling};
use ingot_kernels::step as device;
use ingot_models::Weights;

use super::driver::PinnedMemory;
use super::footprint::{Footprint, STEPS_IN_FLIGHT};
use super::graphs::Graphs;
use super::prefixes::{SharedPrefix, shared_prefixes};
use super::residents::Residents;
use super::staging::{self, Layout};
use super::{Gpu, LaunchOptions, Link, lanes};
use crate::inspect::Inspect;
use crate::ranks::Ranks;
use crate::step::{Capacity, Executor, PoolOptions, Sample, Step};

pub struct CudaExecutor {
    capacity: Capacity,
    stream: Arc<CudaStream>,
    /// A copy between two graphs on one stream would leave the GPU idle for ten microseconds.
    uploads: Arc<CudaStream>,
    residents: Arc<Residents>,
    graphs: Graphs,
    /// By bucket: the step buffer's layout, and the arena offset of the logits.
    layouts: Vec<(Layout, usize)>,
    /// They take turns, and so do their step buffers.
    idle: VecDeque<Slot>,
    unfinished: VecDeque<Slot>,
    /// The last step's bucket and outputs.
    last: (usize, usize),
}

/// The host memory of one step. The device uses it from launch until `done`.
struct Slot {
    /// Which of the step buffers it is copied to.
    buffer: usize,
    description: PinnedMemory,
    reports: PinnedMemory,
    /// For each output, the top logprobs that it asked for.
    alternatives: Vec<Option<usize>>,
    uploaded: CudaEvent,
    done: CudaEvent,
}

/// What an executor's steps are for.
pub enum Role {
    Target,
    /// They are one rank's part of the target's.
    Rank(Link),
    /// They compare code, which may need this much memory. See [`CudaExecutor::replace_code`].
    Trial(Footprint),
    /// They have no edits or masks, and this many of them may be unfinished on the target's stream.
    Draft {
        stream: Arc<CudaStream>,
        steps: usize,
    },
}

impl CudaExecutor {
    /// Loads the weights, captures every bucket, and runs each once, so that no later step is slow.
    pub fn new(
        gpu: Gpu,
        plan: &Plan,
        code: &DeviceCode,
        weights: &Weights,
        pool: PoolOptions,
        launch: LaunchOptions,
    ) -> Result<Self> {
        Self::in_role(Role::Target, gpu, plan, code, weights, pool, launch)
    }

    pub fn in_role(
        role: Role,
        gpu: Gpu,
        plan: &Plan,
        code: &DeviceCode,
        weights: &Weights,
        pool: PoolOptions,
        launch: LaunchOptions,
    ) -> Result<Self> {
        warmed_up(Self::load(role, gpu, plan, code, weights, pool, launch)?)
    }

    /// As [`Self::new`], for every rank of a sharded plan.
    pub fn ranks(
        links: Vec<Link>,
        plan: &Plan,
        code: &DeviceCode,
        weights: &Weights,
        pool: PoolOptions,
        launch: LaunchOptions,
    ) -> Result<Ranks> {
        ensure!(links.len() == plan.ranks(), "the plan is for {} ranks, not {}", plan.ranks(), links.len());
        let shared = Arc::new((plan.clone(), code.clone()));
        let loaders = links.into_iter().enumerate().map(|(rank, link)| {
            let (gpu, shared, weights) = (link.gpu.clone(), shared.clone(), weights.of_rank(rank));
            move || Self::load(Role::Rank(link), gpu, &shared.0, &shared.1, &weights, pool, launch)
        });
        // None runs until all have loaded, since allocating can wait for a GPU that is inside a collective.
        warmed_up(Ranks::start(loaders)?)
    }

    fn load(
        role: Role,
        gpu: Gpu,
        plan: &Plan,
        code: &DeviceCode,
        weights: &Weights,
        pool: PoolOptions,
        launch: LaunchOptions,
    ) -> Result<Self> {
        weights.check(&plan.weights)?;
        let layouts = layouts(plan, code);
        let sizes = Footprint::new(plan, code, pool.context);
        let sizes = if let Role::Trial(room) = role { sizes.max(room) } else { sizes };
        let (buckets, most_outputs) = (plan.buckets(), sizes.most_outputs());

        let (stream, steps, description_bytes) = match &role {
            Role::Target | Role::Rank(_) | Role::Trial(_) => {
                (gpu.context.new_stream()?, STEPS_IN_FLIGHT, sizes.step_buffer)
            }
            Role::Draft { stream, steps } => {
                let bytes = layouts.iter().map(|(layout, _)| layout.most_unedited_bytes(pool.context));
                (stream.clone(), *steps, bytes.max().unwrap_or(0))
            }
        };
        let (is_logged, start) = (!matches!(role, Role::Trial(_)), Instant::now());
        let residents = Arc::new(Residents::new(&gpu, plan, &sizes, weights, pool, &stream)?);
        let copied = start.elapsed().as_secs_f64();
        let link = if let Role::Rank(link) = role { Some(link) } else { None };
        let graphs = Graphs::new(plan, code, residents.clone(), link, launch, &stream)?;
        if is_logged {
            let captured = start.elapsed().as_secs_f64() - copied;
            tracing::info!("copied the weights in {copied:.2} s, and captured the graphs in {captured:.2} s");
        }
        let slot = |index| {
            Ok(Slot {
                buffer: index % STEPS_IN_FLIGHT,
                uploaded: gpu.context.new_event(None)?,
                description: PinnedMemory::new(&gpu.context, description_bytes)?,
                reports: PinnedMemory::new(&gpu.context, most_outputs * size_of::<device::Report>())?,
                alternatives: Vec::new(),
                done: gpu.context.new_event(None)?,
            })
        };
        Ok(Self {
            capacity: Capacity {
                longest_short: plan.longest_short,
                buckets,
                pages: residents.pages,
                context: pool.context.min(plan.positions.unwrap_or(usize::MAX)),
                vocabulary: plan.vocabulary,
            },
            graphs,
            idle: (0..steps).map(slot).collect::<Result<_>>()?,
            unfinished: VecDeque::new(),
            last: (0, 0),
            stream,
            uploads: gpu.context.new_stream()?,
            residents,
            layouts,
        })
    }

    /// The role of a model that draws up to `most_drafts` drafts for each of this executor's steps.
    pub fn draft_role(&self, most_drafts: usize) -> Role {
        // One more step reads what that model has missed.
        Role::Draft { stream: self.stream.clone(), steps: STEPS_IN_FLIGHT * (most_drafts + 1) }
    }

    pub(super) fn settles(&self) -> bool {
        self.graphs.settles()
    }

    pub(super) fn stream(&self) -> &CudaStream {
        &self.stream
    }

    /// Where each step leaves its tokens.
    pub(super) fn sampled_address(&self) -> u64 {
        self.residents.common_addresses(0).sampled
    }

    /// Launches a step that may have lanes.
    ///
    /// # Safety
    /// The arrays of `sources` that lie outside a step buffer must outlive the step, and hold all that its lanes name.
    pub(super) unsafe fn launch_settled(&mut self, step: &Step, sources: Settling) -> Result<()> {
        if step.lanes.is_empty() {
            return self.launch(step);
        }
        let packed = Vec::from_iter(step.lanes.iter().map(|lane| lanes::pack(lane, step)));
        self.enqueue(&lanes::with_lanes_split(step), Some((&packed, sources)))
    }

    fn enqueue(&mut self, step: &Step, lanes: Option<(&[Lane], Settling)>) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        let mut slot = self.idle.pop_front().context("too many steps are already unfinished")?;
        let buffer = &self.residents.step_buffers[slot.buffer];
        let (bucket, prefixes) = self.bucket_and_prefixes(step);
        let (layout, _) = self.layouts[bucket];
        let description = slot.description.bytes_mut();
        let mut bytes = layout.pack(step, &prefixes, description, buffer.address(), slot.reports.address());
        if let Some((lanes, sources)) = lanes {
            bytes = layout.pack_lanes(lanes, sources, description, buffer.address(), bytes);
        }
        // A draft model has more unfinished steps than step buffers.
        if let Some(reader) = self.unfinished.iter().rfind(|other| other.buffer == slot.buffer) {
            self.uploads.wait(&reader.done)?;
        }
        buffer.upload(0, &slot.description, bytes, &self.uploads)?;
        slot.uploaded.record(&self.uploads)?;
        self.stream.wait(&slot.uploaded)?;
        self.graphs.run(bucket, slot.buffer, &self.stream)?;
        slot.done.record(&self.stream)?;

        let alternatives =
            step.outputs.iter().map(|output| Some(output.logprobs?.min(self.capacity.vocabulary)));
        slot.alternatives = alternatives.collect();
        self.unfinished.push_back(slot);
        self.last = (bucket, step.outputs.len());
        Ok(())
    }

    /// Only a mixed bucket has the kernel that reads a shared prefix once, so a decode step that gains enough
    /// from that moves to one.
    fn bucket_and_prefixes(&self, step: &Step) -> (usize, Vec<SharedPrefix>) {
        let layouts = self.layouts.iter().map(|(layout, _)| layout).enumerate();
        let can_run = |(index, layout): &(usize, &Layout)| match self.capacity.buckets[step.bucket].phase {
            Phase::Decode => {
                layout.bucket.phase == Phase::Mixed && layout.bucket.outputs >= step.tokens.len()
            }
            Phase::Mixed => *index == step.bucket,
        };
        let mixed = layouts.filter(can_run).min_by_key(|(_, layout)| layout.bucket.tokens);
        let shared = mixed.map(|(index, layout)| (index, shared_prefixes(step, layout.work)));
        shared.filter(|(_, prefixes)| !prefixes.is_empty()).unwrap_or((step.bucket, Vec::new()))
    }

    /// What each launch of the last step added to it, by the GPU's clock: the time from its predecessor's end
    /// to its own. The last launch has no successor to note its end, and is left out.
    pub fn launch_times(&self) -> Result<Vec<Duration>> {
        ensure!(self.unfinished.is_empty(), "a step is still running");
        let mut began = vec![0u64; self.graphs.launch_count(self.last.0)];
        self.residents.timeline.download(0, bytemuck::cast_slice_mut(&mut began))?;
        Ok(began.windows(2).map(|pair| Duration::from_nanos(pair[1].saturating_sub(pair[0]))).collect())
    }

    /// Fills the arena with NaN before the next step.
    pub fn poison_arena(&self) -> Result<()> {
        self.residents.arena.fill(0xff, &self.stream)
    }

    /// Swaps in other schedules and kernels, to compare them without reloading.
    ///
    /// # Safety
    /// `plan` must have the first plan's weights and caches, and with `code` it must need no more than the first
    /// [`Footprint`], or that of [`Role::Trial`].
    pub unsafe fn replace_code(
        &mut self,
        plan: &Plan,
        code: &DeviceCode,
        launch: LaunchOptions,
    ) -> Result<()> {
        ensure!(self.unfinished.is_empty(), "a step is still running");
        self.graphs = Graphs::new(plan, code, self.residents.clone(), None, launch, &self.stream)?;
        (self.layouts, self.capacity.buckets) = (layouts(plan, code), plan.buckets());
        Ok(())
    }
}

fn warmed_up<E: Executor>(mut executor: E) -> Result<E> {
    // An empty step touches no page.
    for bucket in 0..executor.capacity().buckets.len() {
        (0..STEPS_IN_FLIGHT).try_for_each(|_| executor.launch(&Step { bucket, ..Step::default() }))?;
        (0..STEPS_IN_FLIGHT).try_for_each(|_| executor.finish().map(drop))?;
    }
    Ok(executor)
}

fn layouts(plan: &Plan, code: &DeviceCode) -> Vec<(Layout, usize)> {
    let schedules = plan.schedules.iter().zip(&code.schedules);
    schedules
        .map(|(schedule, code)| (Layout::new(schedule.bucket, code.attention), schedule.logits))
        .collect()
}

impl Executor for CudaExecutor {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.enqueue(step, None)
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        let mut slot = self.unfinished.pop_front().context("no step is running")?;
        slot.done.synchronize().context("the GPU failed")?;
        let reports: &[device::Report] = bytemuck::cast_slice(slot.reports.bytes_mut());
        let samples = reports
            .iter()
            .zip(&slot.alternatives)
            .map(|(report, &count)| staging::unpack(report, count))
            .collect();
        self.idle.push_back(slot);
        Ok(samples)
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        ensure!(self.unfinished.is_empty(), "a step is still running");
        let ((bucket, outputs), vocabulary) = (self.last, self.capacity.vocabulary);
        let mut logits = vec![0.0; outputs * vocabulary];
        self.residents.arena.download(self.layouts[bucket].1, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits.chunks(vocabulary).map(<[f32]>::to_vec).collect())
    }
}

impl Inspect for CudaExecutor {
    fn read_arena(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.residents.arena.download(offset, into)
    }

    fn read_cache(&self, cache: usize, offset: usize, into: &mut [u8]) -> Result<()> {
        self.residents.read_cache(cache, offset, into)
    }

    /// [`Self::launch_times`] summed for each call of the last step's schedule.
    fn call_times(&self, plan: &Plan, code: &DeviceCode) -> Result<Vec<Duration>> {
        let (schedule, code) = (&plan.schedules[self.last.0], &code.schedules[self.last.0]);
        let mut times = self.launch_times()?.into_iter().skip(1);
        Ok(schedule
            .calls
            .iter()
            .map(|call| times.by_ref().take(code.kernels[&call.kernel].len()).sum())
            .collect())
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // Running kernels use memory that the fields are about to free.
        _ = self.stream.synchronize();
    }
}
