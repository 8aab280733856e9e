//! Collectives between threads, through the host's memory.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};
use ingot_cpu_kernels::convert;
use ingot_ir::DType;
use ingot_models::decode;
use itertools::Itertools;

/// One rank's channels to and from every rank, itself included. Dropping it fails all who wait for it.
#[derive(Default)]
pub struct Peer {
    to: Vec<Sender<Arc<[u8]>>>,
    from: Vec<Receiver<Arc<[u8]>>>,
}

impl Peer {
    pub fn group(ranks: usize) -> Vec<Self> {
        let mut peers = Vec::from_iter((0..ranks).map(|_| Self::default()));
        for (source, destination) in (0..ranks).cartesian_product(0..ranks) {
            let (sender, receiver) = mpsc::channel();
            peers[source].to.push(sender);
            peers[destination].from.push(receiver);
        }
        peers
    }

    /// What each rank brought, in their order.
    pub fn exchange(&self, own: &[u8]) -> Result<Vec<Arc<[u8]>>> {
        let own: Arc<[u8]> = own.into();
        self.to.iter().for_each(|peer| _ = peer.send(own.clone()));
        let receive = |(rank, peer): (usize, &Receiver<_>)| {
            peer.recv().with_context(|| format!("rank {rank} has ended"))
        };
        self.from.iter().enumerate().map(receive).collect()
    }
}

/// Sums in f32 and in one order, so that every rank gets the same bits. `into` must be aligned for the type.
pub fn add_up(dtype: DType, terms: &[Arc<[u8]>], into: &mut [u8]) {
    let mut sums = vec![0.0; into.len() / dtype.bytes()];
    for term in terms {
        sums.iter_mut().zip(decode(dtype, term)).for_each(|(sum, value)| *sum += value);
    }
    convert::narrow(dtype, &sums, into);
}
