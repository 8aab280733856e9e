//! Parses Python's pickle format as data. A call is written down, and never made.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// A state dict takes about 30 opcodes a tensor.
const MAX_OPCODES: usize = 1 << 22;

pub const TRUNCATED: &str = "it is truncated; download it again";
const MALFORMED: &str = "its pickle is malformed";

/// Objects refer to each other by number, so neither deep nor cyclic input costs more than its length.
#[derive(Clone, Copy)]
pub struct Id(usize);

pub enum Object<'a> {
    None,
    Integer(i64),
    Text(&'a str),
    /// A module, and a name in it.
    Global(&'a str, &'a str),
    /// A tuple, a list, or a dict's keys and values in turn.
    Items(Vec<Id>),
    /// A function and its arguments.
    Call(Id, Id),
    /// Names data that is stored outside the pickle.
    Persistent(Id),
    /// A value that no tensor depends on.
    Other,
}

pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle, and leaves `input` at its end.
    pub fn parse(input: &mut &'a [u8]) -> Result<Self> {
        let mut machine = Machine { input, ..Machine::default() };
        for _ in 0..MAX_OPCODES {
            match machine.bytes()? {
                [b'.'] => {
                    *input = machine.input;
                    return Ok(Self { root: machine.pop()?, objects: machine.objects });
                }
                [opcode] => machine.step(opcode)?,
            }
        }
        bail!("its pickle has more than {MAX_OPCODES} opcodes")
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0]
    }

    pub fn items(&self, id: Id) -> Result<&[Id]> {
        let Object::Items(items) = self.get(id) else { bail!("expected a tuple, a list or a dict") };
        Ok(items)
    }

    pub fn text(&self, id: Id) -> Result<&'a str> {
        let Object::Text(text) = self.get(id) else { bail!("expected a string") };
        Ok(text)
    }

    pub fn count(&self, id: Id) -> Result<usize> {
        let &Object::Integer(count) = self.get(id) else { bail!("expected an integer") };
        Ok(count.try_into()?)
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// Knows the opcodes that state dicts use, in protocols 2 to 5. The comments give their names in Python.
    fn step(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'b' => return self.pop().map(drop),   // BUILD
            b'q' => return self.number(1).and_then(|key| self.remember(key)), // BINPUT
            b'r' => return self.number(4).and_then(|key| self.remember(key)), // LONG_BINPUT
            0x94 => return self.remember(self.memo.len()), // MEMOIZE
            b'h' => return self.recall(1),         // BINGET
            b'j' => return self.recall(4),         // LONG_BINGET
            b'a' => return self.pop_last(1).and_then(|items| self.extend(items)), // APPEND
            b's' => return self.pop_last(2).and_then(|items| self.extend(items)), // SETITEM
            b'e' | b'u' => return self.pop_marked().and_then(|items| self.extend(items)), // APPENDS, SETITEMS
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'N' => Object::None,
            0x88 | 0x89 => Object::Integer((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Object::Integer(self.number(1)? as i64),         // BININT1
            b'M' => Object::Integer(self.number(2)? as i64),         // BININT2
            b'J' => Object::Integer(i32::from_le_bytes(self.bytes()?).into()), // BININT
            0x8a => self.long()?,                                    // LONG1
            b'G' => self.take(8).map(|_| Object::Other)?,            // BINFLOAT
            b'U' | 0x8c => Object::Text(self.text(1)?),              // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => Object::Text(self.text(4)?),              // BINSTRING, BINUNICODE
            b')' | b']' | b'}' => Object::Items(Vec::new()),         // EMPTY_TUPLE, EMPTY_LIST, EMPTY_DICT
            0x85..=0x87 => Object::Items(self.pop_last(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' => Object::Items(self.pop_marked()?),               // TUPLE
            b'c' => Object::Global(self.line()?, self.line()?),      // GLOBAL
            0x93 => match self.pop_pair()?.map(|id| &self.objects[id.0]) {
                [Object::Text(module), Object::Text(name)] => Object::Global(module, name), // STACK_GLOBAL
                _ => bail!("its pickle names a global with something other than strings"),
            },
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID
            b'R' => self.reduce()?,
            _ => bail!("pickle opcode {opcode:#04x} is not one that plain weights use"),
        };
        self.stack.push(Id(self.objects.len()));
        self.objects.push(object);
        Ok(())
    }

    fn reduce(&mut self) -> Result<Object<'a>> {
        let [function, arguments] = self.pop_pair()?;
        Ok(match self.objects[function.0] {
            Object::Global("collections", "OrderedDict") => Object::Items(Vec::new()),
            _ => Object::Call(function, arguments),
        })
    }

    fn long(&mut self) -> Result<Object<'a>> {
        let length = self.number(1)?;
        let bytes = self.take(length)?;
        let is_small_count = length < 8 && bytes.last().is_none_or(|&top| top < 0x80);
        Ok(if is_small_count { Object::Integer(little_endian(bytes) as i64) } else { Object::Other })
    }

    fn remember(&mut self, key: usize) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key_bytes: usize) -> Result<()> {
        let key = self.number(key_bytes)?;
        self.stack.push(*self.memo.get(&key).context(MALFORMED)?);
        Ok(())
    }

    fn extend(&mut self, more: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        let Object::Items(items) = &mut self.objects[top.0] else { bail!(MALFORMED) };
        items.extend(more);
        Ok(())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context(MALFORMED)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context(MALFORMED)
    }

    fn pop_pair(&mut self) -> Result<[Id; 2]> {
        let second = self.pop()?;
        Ok([self.pop()?, second])
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(MALFORMED)?))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().context(MALFORMED)?;
        self.pop_last(self.stack.len().checked_sub(mark).context(MALFORMED)?)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.input.split_off(..length).context(TRUNCATED)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    fn number(&mut self, bytes: usize) -> Result<usize> {
        self.take(bytes).map(little_endian)
    }

    fn text(&mut self, length_bytes: usize) -> Result<&'a str> {
        let length = self.number(length_bytes)?;
        Ok(str::from_utf8(self.take(length)?)?)
    }

    fn line(&mut self) -> Result<&'a str> {
        let length = self.input.iter().position(|&byte| byte == b'\n').context(TRUNCATED)?;
        Ok(str::from_utf8(&self.take(length + 1)?[..length])?)
    }
}

fn little_endian(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}
