//! Runs a warp, whose lanes may part at a branch and meet again.

use anyhow::Result;

use crate::instructions::{Action, Flow};
use crate::kernel::Kernel;
use crate::machine::Machine;
use crate::registers::{LANES, lanes_of};

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Strand {
    next: usize,
    lanes: u32,
    /// It can do no more in this turn.
    is_parked: bool,
}

/// A warp's strands in the order of their instructions. Running the first lets it catch up with the others.
#[derive(Default)]
pub struct Strands(Vec<Strand>);

impl Strands {
    pub fn start(&mut self, lanes: u32) {
        self.0.clear();
        self.join(0, lanes, false);
    }

    pub fn have_ended(&self) -> bool {
        self.0.is_empty()
    }

    /// Each strand's first lane and next instruction.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.0.iter().map(|strand| (strand.lanes.trailing_zeros() as usize, strand.next))
    }

    fn join(&mut self, next: usize, lanes: u32, is_parked: bool) {
        match self.0.binary_search_by_key(&next, |strand| strand.next) {
            _ if lanes == 0 => {}
            Ok(index) => self.0[index] = Strand { next, lanes: lanes | self.0[index].lanes, is_parked },
            Err(index) => self.0.insert(index, Strand { next, lanes, is_parked }),
        }
    }

    /// Runs until every lane waits or has ended, and says whether that did more than wait or poll.
    pub fn take_turn(&mut self, kernel: &Kernel, machine: &mut Machine) -> Result<bool> {
        self.0.iter_mut().for_each(|strand| strand.is_parked = false);
        let (mut has_advanced, mut has_spun) = (false, false);
        while let Some(index) = self.0.iter().position(|strand| !strand.is_parked) {
            let Strand { mut next, lanes, .. } = self.0.remove(index);
            let elsewhere = self.0.iter().fold(0, |all, strand| all | strand.lanes);
            let meeting = self.0.get(index).map(|strand| strand.next);
            loop {
                let instruction = &kernel.code[next];
                machine.active = instruction.guard.map_or(lanes, |(predicate, value)| {
                    lanes & (machine.registers.mask(predicate) ^ if value { 0 } else { u32::MAX })
                });
                let active = machine.active;
                let lacks_members = |members| {
                    lanes_of(active).any(|lane| machine.registers.view::<u32>(members)(lane) & elsewhere != 0)
                };
                let flow = match &instruction.action {
                    _ if active == 0 => Flow::Next,
                    _ if elsewhere != 0 && instruction.members.is_some_and(lacks_members) => Flow::Wait,
                    Action::Run(run) => match run(machine) {
                        Ok(flow) => flow,
                        Err(fault) => return Err(fault.context(culprit(kernel, machine, instruction.line))),
                    },
                    Action::Branch(target) => {
                        let spins = *target <= next && std::mem::take(&mut machine.warp.has_polled);
                        has_spun |= spins;
                        self.join(*target, active, spins);
                        Flow::Leave
                    }
                    Action::Exit => Flow::Leave,
                };
                match flow {
                    Flow::Wait => break self.join(next, lanes, true),
                    Flow::Leave => {
                        has_advanced = true;
                        break self.join(next + 1, lanes & !active, false);
                    }
                    Flow::Next => (next, has_advanced) = (next + 1, true),
                }
                if Some(next) == meeting {
                    break self.join(next, lanes, false);
                }
            }
        }
        Ok(has_advanced && !has_spun)
    }
}

#[cold]
fn culprit(kernel: &Kernel, machine: &mut Machine, line: usize) -> String {
    let (block, thread) = (machine.block().index, machine.warp.index * LANES + machine.current_lane());
    format!("{}, block {block:?}, thread {thread}, {}", kernel.name, kernel.listing.describe(line))
}
