//! Takes a statement apart. A modifier that nothing takes is an error, so none is misread in silence.

use anyhow::{Context, Result, bail, ensure};

use super::{Action, action};
use crate::layout::Layout;
use crate::machine::{LOCAL_WINDOW, Machine, SHARED_WINDOW};
use crate::ptx::{Operand, Statement, type_bits};
use crate::registers::{Lanes, Register, Value, tabulate};

/// Modifiers of caching and ordering, which change nothing when one thread does everything in turn.
const HINTS: [&str; 18] = [
    "uni", "sync", "aligned", "weak", "relaxed", "acquire", "release", "acq_rel", "volatile", "cta",
    "cluster", "gpu", "sys", "nc", "ca", "cg", "cs", "lu",
];

pub struct Decoder<'a, 'b> {
    pub name: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'b [Operand<'a>],
    layout: &'b mut Layout<'a>,
    members: Option<Register>,
}

#[derive(Clone, Copy)]
pub struct Address {
    base: Register,
    offset: u64,
    window: u64,
}

impl Address {
    /// Each lane's generic address.
    #[inline(always)]
    pub fn all(self, machine: &Machine) -> Lanes<u64> {
        let base = machine.registers.view(self.base);
        tabulate(|lane| self.generic(base(lane)))
    }

    /// The current lane's.
    pub fn get(self, machine: &Machine) -> u64 {
        self.generic(machine.get(self.base))
    }

    #[inline(always)]
    fn generic(self, base: u64) -> u64 {
        // Addresses within a window have 32 bits, and wrap.
        let kept = if self.window == 0 { u64::MAX } else { u32::MAX.into() };
        self.window | base.wrapping_add(self.offset) & kept
    }
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(statement: &'b Statement<'a>, layout: &'b mut Layout<'a>) -> Self {
        let mut modifiers = Vec::from_iter(statement.opcode.split('.'));
        Self { name: modifiers.remove(0), modifiers, operands: &statement.operands, layout, members: None }
    }

    /// Gives the mask of the lanes that must run the instruction together.
    pub fn finish(&self) -> Result<Option<Register>> {
        let is_hint =
            |name: &str| HINTS.contains(&name) || name.starts_with("L1::") || name.starts_with("L2::");
        match self.modifiers.iter().find(|name| !is_hint(name)) {
            Some(name) => bail!("`.{name}` is unknown here"),
            None => Ok(self.members),
        }
    }

    pub fn take(&mut self, is_wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
        Some(self.modifiers.remove(self.modifiers.iter().position(|name| is_wanted(name))?))
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|name| names.contains(&name))
    }

    pub fn has(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// The next modifier, which says what kind of instruction it is.
    pub fn kind(&mut self) -> Result<&'a str> {
        self.take(|name| !HINTS.contains(&name)).context("a modifier is missing")
    }

    pub fn ty(&mut self) -> Result<&'a str> {
        self.take(|name| type_bits(name).is_some()).context("it has no known type")
    }

    pub fn ignore_modifiers(&mut self) {
        self.modifiers.clear();
    }

    /// Where the next state space begins among generic addresses.
    pub fn window(&mut self) -> u64 {
        match self.one_of(&["global", "const", "shared", "shared::cta", "shared::cluster", "local", "param"])
        {
            None | Some("global" | "const" | "param") => 0,
            Some("local") => LOCAL_WINDOW,
            Some(_) => SHARED_WINDOW,
        }
    }

    pub fn needs_whole_warp(&mut self) {
        self.members = Some(self.constant(u32::MAX.into()));
    }

    /// For an instruction whose last operand is the mask of the lanes that take part.
    pub fn needs_members(&mut self) -> Result<Register> {
        let members = self.source(self.count().saturating_sub(1))?;
        Ok(*self.members.insert(members))
    }

    pub fn count(&self) -> usize {
        self.operands.len()
    }

    pub fn operand(&self, index: usize) -> Result<&'b Operand<'a>> {
        self.operands.get(index).context("an operand is missing")
    }

    pub fn constant(&mut self, value: u64) -> Register {
        self.layout.constant(value)
    }

    pub fn immediate(&self, index: usize) -> Result<u64> {
        let Operand::Immediate(value) = self.operand(index)? else { bail!("expected a number") };
        Ok(*value)
    }

    pub fn source(&mut self, index: usize) -> Result<Register> {
        self.layout.source(self.operand(index)?)
    }

    pub fn source_or(&mut self, index: usize, default: u64) -> Result<Register> {
        if index < self.count() { self.source(index) } else { Ok(self.constant(default)) }
    }

    pub fn target(&mut self, index: usize) -> Result<Register> {
        self.layout.target(self.operand(index)?)
    }

    pub fn sources(&mut self, index: usize) -> Result<Vec<Register>> {
        elements(self.operand(index)?).iter().map(|element| self.layout.source(element)).collect()
    }

    pub fn targets(&mut self, index: usize) -> Result<Vec<Register>> {
        elements(self.operand(index)?).iter().map(|element| self.layout.target(element)).collect()
    }

    pub fn address(&mut self, index: usize, window: u64) -> Result<Address> {
        let Operand::Address(parts, offset) = self.operand(index)? else { bail!("expected an address") };
        Ok(Address { base: self.layout.source(&parts[0])?, offset: *offset, window })
    }

    /// What follows a tensor map's address.
    pub fn coordinates(&mut self, index: usize) -> Result<Vec<Register>> {
        let Operand::Address(parts, _) = self.operand(index)? else { bail!("expected an address") };
        parts[1..].iter().flat_map(elements).map(|element| self.layout.source(element)).collect()
    }

    /// Sets the first operand to a function of the others, in each lane.
    pub fn map<A: Value, R: Value, const N: usize>(
        &mut self,
        function: impl Fn([A; N]) -> R + Send + Sync + 'static,
    ) -> Result<Action> {
        let sources = (1..self.count()).map(|index| self.source(index)).collect::<Result<Vec<_>>>()?;
        ensure!(sources.len() == N, "expected {} operands", N + 1);
        map(self.target(0)?, std::array::from_fn(|index| sources[index]), function)
    }
}

pub fn map<A: Value, R: Value, const N: usize>(
    target: Register,
    sources: [Register; N],
    function: impl Fn([A; N]) -> R + Send + Sync + 'static,
) -> Result<Action> {
    action(move |machine| {
        let results = {
            let views = sources.map(|source| machine.registers.view::<A>(source));
            tabulate(|lane| function(tabulate(|index| views[index](lane))))
        };
        machine.write(target, &results);
        Ok(())
    })
}

fn elements<'a, 'b>(operand: &'b Operand<'a>) -> &'b [Operand<'a>] {
    if let Operand::List(elements) = operand { elements } else { std::slice::from_ref(operand) }
}
