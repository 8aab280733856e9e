//! Turns each statement into a closure that runs it for a whole warp.

mod barriers;
mod convert;
mod copies;
mod decoder;
mod float;
mod integer;
mod lanes;
mod matrices;
mod memory;
mod mma;
mod wgmma;

use anyhow::{Context, Result, bail};

use crate::layout::Layout;
use crate::machine::Machine;
use crate::ptx::{Operand, Statement};
use crate::registers::Register;
use decoder::Decoder;

pub struct Instruction {
    pub action: Action,
    /// A predicate, and the value for which a lane takes part.
    pub guard: Option<(Register, bool)>,
    /// The mask of the lanes that must reach it together, unless they have ended.
    pub members: Option<Register>,
    pub line: usize,
}

type Run = dyn Fn(&mut Machine) -> Result<Flow> + Send + Sync;

pub enum Action {
    Run(Box<Run>),
    Branch(usize),
    Exit,
}

pub enum Flow {
    Next,
    /// The instruction must be tried again later.
    Wait,
    /// The active lanes have branched or ended.
    Leave,
}

fn action(run: impl Fn(&mut Machine) -> Result<()> + Send + Sync + 'static) -> Result<Action> {
    waiting(move |machine| run(machine).map(|()| true))
}

/// An action that says whether it is done.
fn waiting(run: impl Fn(&mut Machine) -> Result<bool> + Send + Sync + 'static) -> Result<Action> {
    Ok(Action::Run(Box::new(move |machine| Ok(if run(machine)? { Flow::Next } else { Flow::Wait }))))
}

fn nothing() -> Result<Action> {
    action(|_| Ok(()))
}

pub fn decode<'a>(statement: &Statement<'a>, layout: &mut Layout<'a>) -> Result<Instruction> {
    let guard = match &statement.guard {
        Some((value, predicate)) => Some((layout.source(predicate)?, *value)),
        None => None,
    };
    let mut decoder = Decoder::new(statement, layout);
    let decoded = choose(&mut decoder).and_then(|action| Ok((action, decoder.finish()?)));
    let (action, members) = decoded.with_context(|| format!("`{}` is not simulated", statement.opcode))?;
    Ok(Instruction { action, guard, members, line: statement.line })
}

fn choose(op: &mut Decoder) -> Result<Action> {
    match op.name {
        "bra" => match op.operand(0)? {
            Operand::Label(target) => Ok(Action::Branch(*target)),
            _ => bail!("expected a label"),
        },
        "ret" | "exit" => Ok(Action::Exit),
        "trap" => action(|_| bail!("the kernel trapped")),
        // These only affect timing, or the order in which other threads see writes.
        "fence" | "membar" | "prefetch" | "griddepcontrol" | "setmaxnreg" | "nanosleep" => {
            op.ignore_modifiers();
            nothing()
        }
        "mov" => convert::mov(op),
        "cvt" => convert::cvt(op),
        "ld" => memory::load(op),
        "st" => memory::store(op),
        "atom" | "red" => memory::atomic(op),
        "cvta" | "mapa" => memory::map_address(op),
        "cp" => copies::decode(op),
        "bar" | "barrier" => barriers::barrier(op),
        "mbarrier" => barriers::mbarrier(op),
        "shfl" | "vote" | "match" | "redux" | "activemask" | "elect" => lanes::decode(op),
        "ldmatrix" | "stmatrix" | "movmatrix" => matrices::decode(op),
        "mma" => mma::decode(op),
        "wgmma" => wgmma::decode(op),
        _ => match op.ty()? {
            ty if op.name != "selp" && ty.contains('f') => float::decode(op, ty),
            ty => integer::decode(op, ty),
        },
    }
}
