//! Gives a kernel's registers and constants their rows, and its variables their addresses.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail};

use crate::block::FIRST_SHARED_ADDRESS;
use crate::launch::{SpecialRegister, special_register};
use crate::machine::{LOCAL_WINDOW, PARAMETER_WINDOW};
use crate::ptx::{Entry, Operand, Variable};
use crate::registers::{LANES, Register, Registers, SINK, ZERO};

pub struct Layout<'a> {
    rows: u32,
    /// By the entry's number for it. Those that it never uses have none.
    registers: Vec<Option<Register>>,
    constants: HashMap<u64, Register>,
    pub specials: HashMap<&'a str, (Register, SpecialRegister)>,
    /// The addresses of the entry's variables, and of the module's.
    variables: Vec<u64>,
    addresses: HashMap<&'a str, u64>,
    pub parameters: Vec<Range<usize>>,
    pub static_shared_bytes: usize,
    pub local_bytes: usize,
}

impl<'a> Layout<'a> {
    pub fn new(entry: &Entry<'a>, outer: &[Variable<'a>], globals: HashMap<&'a str, u64>) -> Self {
        let mut layout = Self {
            rows: SINK + 1,
            registers: vec![None; entry.is_wide.len()],
            constants: HashMap::new(),
            specials: HashMap::new(),
            variables: vec![0; entry.variables.len()],
            addresses: globals,
            parameters: Vec::new(),
            static_shared_bytes: 0,
            local_bytes: 0,
        };
        layout.place_registers(entry);
        // Dynamic shared memory has no size, and comes last.
        let mut variables = Vec::from_iter(entry.variables.iter().chain(outer).enumerate());
        variables.sort_by_key(|(_, variable)| variable.bytes == 0);
        let mut parameter_bytes = 0;
        for (index, variable) in variables {
            let (used, base) = match variable.space {
                // `ld.param` reads both kinds, so their addresses are generic.
                ".param" => (&mut parameter_bytes, PARAMETER_WINDOW),
                ".call" => (&mut layout.local_bytes, LOCAL_WINDOW),
                ".local" => (&mut layout.local_bytes, 0),
                ".shared" => (&mut layout.static_shared_bytes, FIRST_SHARED_ADDRESS as u64),
                _ => continue,
            };
            let start = used.next_multiple_of(variable.alignment);
            *used = start + variable.bytes;
            layout.parameters.extend((variable.space == ".param").then_some(start..*used));
            match layout.variables.get_mut(index) {
                Some(address) => *address = base + start as u64,
                None => _ = layout.addresses.insert(variable.name, base + start as u64),
            }
        }
        layout
    }

    /// PTX names thousands of registers. Those that live within one basic block share rows, so that a warp
    /// stays in the CPU's cache.
    fn place_registers(&mut self, entry: &Entry) {
        let (mut starts_block, mut block) = (vec![false; entry.statements.len() + 1], 0);
        for (index, statement) in entry.statements.iter().enumerate() {
            if let [Operand::Label(target)] = statement.operands[..] {
                (starts_block[target], starts_block[index + 1]) = (true, true);
            }
        }
        // For each register: the block that sets it and alone uses it, if any, and its last statement.
        let mut lives = vec![None; entry.is_wide.len()];
        let mut mentions = Vec::new();
        for (index, statement) in entry.statements.iter().enumerate() {
            block += usize::from(starts_block[index]);
            let (mut first, mut rest) = (Vec::new(), Vec::new());
            for (place, operand) in statement.operands.iter().enumerate() {
                collect_registers(operand, if place == 0 { &mut first } else { &mut rest });
            }
            statement.guard.iter().for_each(|(_, guard)| collect_registers(guard, &mut rest));
            let overwrites = statement.guard.is_none() && !statement.opcode.starts_with("wgmma");
            for (numbers, is_set) in [(&rest, false), (&first, overwrites)] {
                for &number in numbers {
                    let is_local = lives[number].map_or(is_set, |(home, _)| home == Some(block));
                    lives[number] = Some((is_local.then_some(block), index));
                }
            }
            mentions.push([first, rest].concat());
        }
        let mut spare = [Vec::new(), Vec::new()];
        for (index, numbers) in mentions.into_iter().enumerate() {
            for &number in &numbers {
                if self.registers[number].is_none() {
                    let is_wide = entry.is_wide[number];
                    let reused = lives[number]
                        .and_then(|(home, _)| home.and_then(|_| spare[usize::from(is_wide)].pop()));
                    self.registers[number] = Some(reused.unwrap_or_else(|| self.fresh(is_wide)));
                }
            }
            for number in numbers {
                if lives[number].take_if(|(home, last)| home.is_some() && *last == index).is_some() {
                    spare[usize::from(entry.is_wide[number])].extend(self.registers[number]);
                }
            }
        }
    }

    fn fresh(&mut self, is_wide: bool) -> Register {
        let low = self.rows;
        self.rows += 1 + u32::from(is_wide);
        Register { low, high: if is_wide { low + 1 } else { ZERO } }
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let register = self.constants.get(&value).copied().unwrap_or_else(|| self.fresh(value >> 32 != 0));
        *self.constants.entry(value).or_insert(register)
    }

    pub fn source(&mut self, operand: &Operand<'a>) -> Result<Register> {
        Ok(match *operand {
            Operand::Register(number) => self.registers[number].context("the register has no row")?,
            Operand::Variable(index) => self.constant(self.variables[index]),
            Operand::Immediate(value) => self.constant(value),
            Operand::Name(name) if self.addresses.contains_key(name) => self.constant(self.addresses[name]),
            Operand::Name(name) if self.specials.contains_key(name) => self.specials[name].0,
            Operand::Name(name) => {
                let value = special_register(name).with_context(|| format!("`{name}` is unknown"))?;
                let register = self.fresh(false);
                self.specials.insert(name, (register, value));
                register
            }
            _ => bail!("expected a single value"),
        })
    }

    pub fn target(&mut self, operand: &Operand<'a>) -> Result<Register> {
        match operand {
            Operand::Name("_") => Ok(Register::UNWANTED),
            Operand::Register(_) => self.source(operand),
            _ => bail!("expected a register"),
        }
    }

    pub fn initial_registers(&self) -> Registers {
        let mut registers = Registers::poisoned(self.rows as usize);
        for (&value, &register) in &self.constants {
            registers.write(register, u32::MAX, &[value; LANES]);
        }
        registers
    }
}

fn collect_registers(operand: &Operand, numbers: &mut Vec<usize>) {
    match operand {
        Operand::Register(number) => numbers.push(*number),
        Operand::List(parts) | Operand::Address(parts, _) => {
            parts.iter().for_each(|part| collect_registers(part, numbers));
        }
        _ => {}
    }
}
