//! A kernel, decoded and ready to launch.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, Result};

use crate::global::{self, Global, Side};
use crate::instructions::{Instruction, decode};
use crate::launch::SpecialRegister;
use crate::layout::Layout;
use crate::listing::Listing;
use crate::ptx::{self, Entry, Variable};
use crate::registers::{Register, Registers};

/// What a block may have without asking for more.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub initial_registers: Registers,
    pub specials: Vec<(Register, SpecialRegister)>,
    pub parameters: Vec<Range<usize>>,
    pub most_threads: u64,
    pub local_bytes: usize,
    pub static_shared_bytes: usize,
    pub most_dynamic_shared_bytes: AtomicUsize,
    pub listing: Listing,
    _globals: Arc<Globals>,
}

/// The allocation that holds a module's global and constant variables.
struct Globals(u64);

impl Drop for Globals {
    fn drop(&mut self) {
        _ = global::free(self.0);
    }
}

impl Kernel {
    pub fn load(text: &str) -> Result<Vec<Arc<Self>>> {
        let module = ptx::parse(text).with_context(|| Listing::new(text).file().to_owned())?;
        let (globals, addresses) = place_globals(&module.variables)?;
        let load = |entry: &Entry| {
            let layout = Layout::new(entry, &module.variables, addresses.clone());
            Self::new(entry, layout, Listing::new(text), globals.clone()).map(Arc::new)
        };
        module.entries.iter().map(load).collect()
    }

    fn new<'a>(
        entry: &Entry<'a>,
        mut layout: Layout<'a>,
        listing: Listing,
        globals: Arc<Globals>,
    ) -> Result<Self> {
        let code = entry.statements.iter().map(|statement| {
            decode(statement, &mut layout)
                .with_context(|| format!("{}, {}", entry.name, listing.describe(statement.line)))
        });
        Ok(Self {
            name: entry.name.to_owned(),
            code: code.collect::<Result<_>>()?,
            initial_registers: layout.initial_registers(),
            specials: layout.specials.into_values().collect(),
            parameters: layout.parameters,
            most_threads: entry.most_threads.unwrap_or(1024),
            local_bytes: layout.local_bytes,
            static_shared_bytes: layout.static_shared_bytes,
            most_dynamic_shared_bytes: DEFAULT_SHARED_BYTES.saturating_sub(layout.static_shared_bytes).into(),
            listing,
            _globals: globals,
        })
    }
}

fn place_globals<'a>(variables: &[Variable<'a>]) -> Result<(Arc<Globals>, HashMap<&'a str, u64>)> {
    let (mut image, mut offsets) = (Vec::<u8>::new(), Vec::new());
    for variable in variables.iter().filter(|variable| variable.space != ".shared") {
        let offset = image.len().next_multiple_of(variable.alignment);
        image.resize(offset + variable.bytes, 0);
        image[offset..][..variable.initial.len()].copy_from_slice(&variable.initial);
        offsets.push((variable.name, offset as u64));
    }
    let start = global::allocate(image.len(), Side::Device).context("out of memory")?;
    Global::now().bytes(start, image.len())?.copy_from_slice(&image);
    let addresses = offsets.into_iter().map(|(name, offset)| (name, start + offset));
    Ok((Arc::new(Globals(start)), addresses.collect()))
}
