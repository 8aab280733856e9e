//! A fused group, ready to run.

use anyhow::Result;
use ingot_cpu_kernels::{Buffer, Threads};
use ingot_ir::parallel::Exchange;
use ingot_ir::{Function, Op, Rows};

use super::collective;
use super::frame::Frame;
use super::matmul::Matmul;
use super::program::{Fusion, Program};
use super::stages::InStages;
use super::staging::Layout;
use crate::ranks::Peer;

pub struct Kernel {
    rows: Rows,
    /// Stores what does not follow from the anchor, such as the keys that it will attend to. The anchor's
    /// prologue recomputes whatever the two share, which is cheap beside the anchor.
    unanchored: Program,
    anchor: Option<Anchor>,
}

enum Anchor {
    Linear(Matmul),
    Collective(Exchange),
    Other(InStages),
}

/// What any of the kernels keeps between its stages.
pub struct Workspace {
    matmul: Vec<Buffer>,
    others: [Buffer; 2],
}

impl Workspace {
    pub fn new(kernels: &[Kernel], threads: usize, poison: bool) -> Result<Self> {
        let (mut matmul, mut others) = (0, 0);
        for anchor in kernels.iter().flat_map(|kernel| &kernel.anchor) {
            match anchor {
                Anchor::Linear(anchor) => matmul = anchor.staged_bytes().max(matmul),
                Anchor::Collective(_) => {}
                Anchor::Other(anchor) => others = anchor.staged_bytes().max(others),
            }
        }
        Ok(Self {
            matmul: (0..threads).map(|_| Buffer::new(matmul, poison)).collect::<Result<_>>()?,
            others: [Buffer::new(others, poison)?, Buffer::new(others, poison)?],
        })
    }
}

impl Kernel {
    pub fn new(function: &Function) -> Result<Self> {
        let fusion = Fusion::new(function)?;
        let anchor = function.anchor().map(|anchor| match function[anchor].op {
            Op::Linear => Matmul::new(&fusion, anchor).map(Anchor::Linear),
            _ if let Some(exchange) = function.exchange() => Ok(Anchor::Collective(exchange)),
            _ => InStages::new(&fusion, anchor).map(Anchor::Other),
        });
        Ok(Self { rows: function.extent(), unanchored: fusion.unanchored()?, anchor: anchor.transpose()? })
    }

    pub fn run(
        &self,
        frame: Frame,
        workspace: &mut Workspace,
        threads: &mut Threads,
        peer: &Peer,
    ) -> Result<()> {
        let rows = frame.batch.rows(self.rows);
        if rows == 0 {
            return Ok(());
        }
        let nothing_staged = Layout::default().slab(0..rows, &workspace.others[0]);
        self.unanchored.run_rows(frame, &nothing_staged, None, threads);
        match &self.anchor {
            Some(Anchor::Linear(matmul)) => matmul.run(frame, rows, &mut workspace.matmul, threads),
            Some(Anchor::Other(anchor)) => anchor.run(frame, rows, &mut workspace.others, threads),
            &Some(Anchor::Collective(exchange)) => collective::run(exchange, frame, peer)?,
            None => {}
        }
        Ok(())
    }
}
