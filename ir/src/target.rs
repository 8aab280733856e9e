//! The hardware that a plan is compiled for.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use anyhow::{Error, Result, anyhow};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Bucket;
use crate::parallel::{Collective, Exchange};

/// What a collective takes however little it moves. This is assumed, as are the links' rates.
const COLLECTIVE_NS: f64 = 10_000.0;

/// A kind of processor, with the figures of its most common example that the cost models use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// The compute capability, such as 90. `None` is the CPU.
    pub sm: Option<u32>,
    /// Multiprocessors, or CPU cores.
    pub cores: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Bytes a nanosecond from main memory.
    pub bandwidth: f64,
    /// Bytes a nanosecond from the last-level cache.
    pub cache_bandwidth: f64,
    /// Matmul FLOPs a nanosecond.
    pub flops: f64,
    /// What one more kernel adds to a step.
    pub launch_ns: f64,
}

impl Target {
    pub const CPU: Self = Self {
        sm: None,
        cores: 8,
        shared_bytes: 0,
        bandwidth: 50.0,
        cache_bandwidth: 400.0,
        flops: 600.0,
        launch_ns: 2000.0,
    };

    /// The A100, A10G, L40S, H100, B200 and RTX 5090.
    pub const GPUS: [Self; 6] = [
        Self::gpu(80, 108, 163, 1800.0, 270.0),
        Self::gpu(86, 80, 99, 550.0, 65.0),
        Self::gpu(89, 142, 99, 800.0, 250.0),
        Self::gpu(90, 132, 227, 3160.0, 800.0),
        Self::gpu(100, 148, 227, 7000.0, 550.0),
        Self::gpu(120, 170, 99, 1650.0, 200.0),
    ];

    const fn gpu(sm: u32, cores: usize, shared_kib: usize, bandwidth: f64, teraflops: f64) -> Self {
        Self {
            sm: Some(sm),
            cores,
            shared_bytes: shared_kib * 1024,
            bandwidth,
            cache_bandwidth: 42.0 * cores as f64,
            flops: teraflops * 1e3,
            launch_ns: if sm >= 90 { 1600.0 } else { 2500.0 },
        }
    }

    /// Whether its tensor cores multiply FP8, at twice the rate of `flops`.
    pub fn multiplies_fp8(&self) -> bool {
        self.sm >= Some(89)
    }

    /// Whether it can do so when both factors' scales change along the depth.
    pub fn multiplies_fp8_blocks(&self) -> bool {
        self.sm == Some(90)
    }

    /// The time of a collective around a ring, at four fifths of the rate of NVLink or of PCIe 4.
    pub fn exchange_ns(&self, Exchange { collective, ranks, operand }: Exchange, bucket: Bucket) -> f64 {
        let link = match self.sm {
            None => self.bandwidth,
            Some(80) => 300.0,
            Some(90) => 450.0,
            Some(100) => 900.0,
            Some(_) => 32.0,
        };
        let each_hop = if collective == Collective::AllReduce { 2.0 / ranks as f64 } else { 1.0 };
        COLLECTIVE_NS + ((ranks - 1) * bucket.bytes(operand)) as f64 * each_hop / (0.8 * link)
    }

    /// Whether a kernel may start before its predecessor ends (programmatic dependent launch).
    pub fn overlaps_launches(&self) -> bool {
        self.sm >= Some(90)
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.sm {
            Some(sm) => write!(f, "sm_{sm}"),
            None => write!(f, "cpu"),
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = || std::iter::once(Self::CPU).chain(Self::GPUS);
        known()
            .find(|target| target.to_string() == name)
            .ok_or_else(|| anyhow!("there is no target `{name}`; the targets are {}", known().join(", ")))
    }
}
