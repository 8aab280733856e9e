//! How one rank's GPU reaches the others.

use std::cell::RefCell;

use anyhow::Result;
use cudarc::driver::CudaStream;
use ingot_ir::parallel::{Collective, Exchange};
use ingot_ir::plan::Call;
use ingot_ir::{Bucket, DType};

use super::Gpu;
use super::driver::PinnedMemory;
use super::nccl::{Communicator, Nccl};
use super::residents::Residents;
use crate::ranks::{Peer, add_up, arena_offsets};

/// A rank's GPU, and its end of the collectives.
pub struct Link {
    pub(super) gpu: Gpu,
    transport: Transport,
}

enum Transport {
    Nccl(RefCell<Communicator>),
    Host(Peer),
}

impl Link {
    /// A rank on each of these GPUs.
    pub fn over_nccl(gpus: Vec<Gpu>) -> Result<Vec<Self>> {
        let communicators = Nccl::open()?.connect(&gpus)?.into_iter();
        let link = |(gpu, communicator)| Self { gpu, transport: Transport::Nccl(RefCell::new(communicator)) };
        Ok(gpus.into_iter().zip(communicators).map(link).collect())
    }

    /// Ranks that share one GPU, which NCCL does not allow. It is slow and has no graphs, but checks their kernels.
    pub fn through_host(gpu: &Gpu, ranks: usize) -> Vec<Self> {
        let link = |peer| Self { gpu: gpu.clone(), transport: Transport::Host(peer) };
        Peer::group(ranks).into_iter().map(link).collect()
    }

    pub(super) fn can_be_captured(&self) -> bool {
        matches!(self.transport, Transport::Nccl(_))
    }

    /// # Safety
    /// The residents must be this rank's, be made for the transfer's plan, and outlive each run of the transfer.
    pub(super) unsafe fn enqueue(
        &self,
        transfer: &Transfer,
        residents: &Residents,
        stream: &CudaStream,
    ) -> Result<()> {
        // A gather arrives rank after rank, and its call's kernel interleaves the rows.
        let (memory, to) = match transfer.collective {
            Collective::AllReduce => (&residents.arena, transfer.to),
            Collective::AllGather => (&residents.scratch, 0),
        };
        match &self.transport {
            Transport::Nccl(communicator) => {
                let (from, to) =
                    (residents.arena.address() + transfer.from as u64, memory.address() + to as u64);
                // SAFETY: the plan sizes the arena for its calls, and its code the scratch for its gathers.
                unsafe { communicator.borrow_mut().enqueue(transfer, from, to, stream) }
            }
            Transport::Host(peer) => {
                let mut own = vec![0; transfer.bytes];
                stream.synchronize()?;
                residents.arena.download(transfer.from, &mut own)?;
                let parts = peer.exchange(&own)?;
                let bytes =
                    own.len() * if transfer.collective == Collective::AllGather { parts.len() } else { 1 };
                let mut result = PinnedMemory::new(stream.context(), bytes)?;
                match transfer.collective {
                    Collective::AllReduce => add_up(transfer.dtype, &parts, result.bytes_mut()),
                    Collective::AllGather => result.bytes_mut().copy_from_slice(&parts.concat()),
                }
                memory.upload(to, &result, bytes, stream)?;
                Ok(stream.synchronize()?)
            }
        }
    }
}

/// One call of a collective. A graph's sizes are fixed, so it moves the bucket's padding too.
pub struct Transfer {
    pub collective: Collective,
    pub dtype: DType,
    /// What each rank brings.
    pub bytes: usize,
    /// The arena offsets of the operand and the result.
    from: usize,
    to: usize,
}

impl Transfer {
    pub fn new(Exchange { collective, operand, .. }: Exchange, call: &Call, bucket: Bucket) -> Result<Self> {
        let (from, to) = arena_offsets(call)?;
        Ok(Self { collective, dtype: operand.dtype, bytes: bucket.bytes(operand), from, to })
    }
}
