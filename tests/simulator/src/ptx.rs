//! Parses the PTX that NVRTC writes, and inlines its calls.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::scanner::Scanner;

#[derive(Default)]
pub struct Module<'a> {
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub most_threads: Option<u64>,
    /// The parameters, then the other variables. Those of calls have the space `.call`.
    pub variables: Vec<Variable<'a>>,
    /// For each register, whether it has 64 bits.
    pub is_wide: Vec<bool>,
    pub statements: Vec<Statement<'a>>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: &'a str,
    pub alignment: usize,
    /// Zero for dynamic shared memory.
    pub bytes: usize,
    pub initial: Vec<u8>,
}

pub struct Statement<'a> {
    pub line: usize,
    /// The value that a predicate must have for the statement to run, and that predicate.
    pub guard: Option<(bool, Operand<'a>)>,
    /// With its modifiers.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Clone)]
pub enum Operand<'a> {
    Register(usize),
    Immediate(u64),
    /// One of the entry's variables.
    Variable(usize),
    /// A module's variable, a special register, or `_`.
    Name(&'a str),
    /// The index of a statement.
    Label(usize),
    /// `{a, b}` or `a|b`.
    List(Vec<Operand<'a>>),
    /// `[base+offset]`, or `[base, coordinates]`.
    Address(Vec<Operand<'a>>, u64),
}

/// The size of a type such as `u32` or `f16x2`.
pub fn type_bits(name: &str) -> Option<usize> {
    match name {
        "pred" => Some(1),
        "b8" | "u8" | "s8" | "e4m3" | "e5m2" => Some(8),
        "b16" | "u16" | "s16" | "f16" | "bf16" | "e4m3x2" | "e5m2x2" => Some(16),
        "b32" | "u32" | "s32" | "f32" | "f16x2" | "bf16x2" => Some(32),
        "b64" | "u64" | "s64" | "f64" => Some(64),
        _ => None,
    }
}

pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser { text: Scanner::new(text), functions: HashMap::new(), entry: Entry::default() };
    parser.module().with_context(|| format!("cannot parse PTX line {}", parser.text.line))
}

/// What each pair of braces around a place declares, from the outermost. A run of registers such as `%r<9>`
/// is under its prefix.
type Scopes<'a> = Vec<HashMap<&'a str, Operand<'a>>>;

#[derive(Clone)]
struct Function<'a> {
    /// The names of its result, if it has one, and of its parameters.
    formals: Vec<&'a str>,
    body: Scanner<'a>,
}

struct Parser<'a> {
    text: Scanner<'a>,
    functions: HashMap<&'a str, Function<'a>>,
    entry: Entry<'a>,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result<Module<'a>> {
        let (mut variables, mut entries) = (Vec::new(), Vec::new());
        while !self.text.has_ended() {
            match self.text.word() {
                ".version" | ".target" | ".address_size" | ".file" => self.text.skip_past("\n"),
                ".section" => self.text.skip_past("}"),
                ".visible" | ".extern" | ".weak" => {}
                space @ (".global" | ".const" | ".shared") => {
                    variables.push(variable(&mut self.text, space)?)
                }
                ".func" => self.function()?,
                // It may call functions that are defined further on.
                ".entry" => {
                    entries.push(self.text);
                    self.text.skip_past(")");
                    most_threads(&mut self.text)?;
                    self.text.skip_braces()?;
                }
                other => bail!("unknown directive `{other}`"),
            }
        }
        Ok(Module {
            variables,
            entries: entries.into_iter().map(|at| self.entry(at)).collect::<Result<_>>()?,
        })
    }

    fn function(&mut self) -> Result<()> {
        let (results, name, arguments) =
            (parameters(&mut self.text)?, self.text.word(), parameters(&mut self.text)?);
        if !self.text.eat(';') {
            let formals = results.iter().chain(&arguments).map(|formal| formal.name).collect();
            self.functions.insert(name, Function { formals, body: self.text });
            self.text.skip_braces()?;
        }
        Ok(())
    }

    fn entry(&mut self, start: Scanner<'a>) -> Result<Entry<'a>> {
        self.text = start;
        self.entry.name = self.text.word();
        let formals =
            parameters(&mut self.text)?.into_iter().map(|formal| (formal.name, self.declare(formal)));
        let mut scopes = vec![formals.collect()];
        self.entry.most_threads = most_threads(&mut self.text)?;
        self.braces(&mut scopes)?;
        self.entry.statements.push(Statement {
            line: self.text.line,
            guard: None,
            opcode: "ret",
            operands: Vec::new(),
        });
        Ok(std::mem::take(&mut self.entry))
    }

    fn declare(&mut self, variable: Variable<'a>) -> Operand<'a> {
        // Every call of a function has the same shared memory.
        let variables = &mut self.entry.variables;
        let known =
            variables.iter().position(|known| known.space == ".shared" && known.name == variable.name);
        Operand::Variable(known.unwrap_or_else(|| {
            variables.push(variable);
            variables.len() - 1
        }))
    }

    fn braces(&mut self, scopes: &mut Scopes<'a>) -> Result<()> {
        let (first, depth, mut labels) = (self.entry.statements.len(), scopes.len(), HashMap::new());
        self.text.expect('{')?;
        scopes.push(HashMap::new());
        while !self.text.eat('}') {
            if self.text.is_at('{') {
                self.braces(scopes)?;
                continue;
            }
            let guard = if self.text.eat('@') {
                Some((!self.text.eat('!'), operand(&mut self.text, scopes)?))
            } else {
                None
            };
            match self.text.word() {
                ".loc" => self.text.skip_past("\n"),
                ".pragma" => self.text.skip_past(";"),
                word if word.starts_with(".reg") => scopes[depth].extend(self.registers(&word[4..])?),
                space @ (".shared" | ".local" | ".param") => {
                    let variable = variable(&mut self.text, if space == ".param" { ".call" } else { space })?;
                    scopes[depth].insert(variable.name, self.declare(variable));
                }
                label if self.text.eat(':') => _ = labels.insert(label, self.entry.statements.len()),
                "call" | "call.uni" if guard.is_none() => self.inline_call(scopes)?,
                opcode => {
                    let (line, mut operands) = (self.text.line, Vec::new());
                    if !self.text.is_at(';') {
                        operands = self.text.separated(|text| operand(text, scopes))?;
                    }
                    self.text.expect(';')?;
                    self.entry.statements.push(Statement { line, guard, opcode, operands });
                }
            }
        }
        scopes.pop();
        for statement in self.entry.statements[first..].iter_mut().filter(|_| !labels.is_empty()) {
            if let [Operand::Name(name)] = statement.operands[..]
                && let Some(&index) = labels.get(name)
            {
                statement.operands = vec![Operand::Label(index)];
            }
        }
        Ok(())
    }

    fn inline_call(&mut self, scopes: &Scopes<'a>) -> Result<()> {
        let (mut name, mut actuals) = ("", Vec::new());
        self.text.separated(|text| {
            if !text.eat('(') {
                name = text.word();
            } else if !text.eat(')') {
                actuals.extend(text.separated(|text| operand(text, scopes))?);
                text.expect(')')?;
            }
            Ok(())
        })?;
        self.text.expect(';')?;
        // Taking it out for the while turns recursion into an error.
        let function = self.functions.remove(name).with_context(|| format!("cannot inline {name}"))?;
        let (caller, first) = (std::mem::replace(&mut self.text, function.body), self.entry.statements.len());
        self.braces(&mut vec![function.formals.iter().copied().zip(actuals).collect()])?;
        let end = self.entry.statements.len();
        for statement in
            self.entry.statements[first..].iter_mut().filter(|statement| statement.opcode == "ret")
        {
            (statement.opcode, statement.operands) = ("bra", vec![Operand::Label(end)]);
        }
        self.functions.insert(name, function);
        self.text = caller;
        Ok(())
    }

    /// `ty` is empty unless it was joined to `.reg`.
    fn registers(&mut self, ty: &str) -> Result<Vec<(&'a str, Operand<'a>)>> {
        let bits = type_bits(if ty.is_empty() { self.text.word() } else { ty }.trim_start_matches('.'))
            .context("unknown type of register")?;
        let is_wide = &mut self.entry.is_wide;
        let registers = self.text.separated(|text| {
            let (name, first) = (text.word(), is_wide.len());
            let count = if text.eat('<') { (text.number()?, text.expect('>')?).0 } else { 1 };
            is_wide.resize(first + count as usize, bits == 64);
            Ok((name, Operand::Register(first)))
        })?;
        self.text.expect(';').map(|()| registers)
    }
}

fn parameters<'a>(text: &mut Scanner<'a>) -> Result<Vec<Variable<'a>>> {
    let mut parameters = Vec::new();
    if text.eat('(') {
        while !text.eat(')') {
            ensure!(text.word() == ".param", "expected a parameter");
            parameters.push(variable(text, ".param")?);
        }
    }
    Ok(parameters)
}

/// Reads the directives before an entry's body.
fn most_threads(text: &mut Scanner) -> Result<Option<u64>> {
    let mut most = None;
    while !text.is_at('{') {
        match (text.word(), text.separated(Scanner::number)) {
            (".maxntid" | ".reqntid", extents) => most = Some(extents?.iter().product()),
            (".minnctapersm" | ".maxnreg", _) => {}
            (other, _) => bail!("unknown directive `{other}`"),
        }
    }
    Ok(most)
}

fn variable<'a>(text: &mut Scanner<'a>, space: &'a str) -> Result<Variable<'a>> {
    let (mut alignment, mut element_bytes, mut is_pointer) = (1, 0, false);
    let name = loop {
        match text.word() {
            ".ptr" | ".global" => is_pointer = true,
            // A pointer's alignment is that of what it points at.
            ".align" if is_pointer => _ = text.number()?,
            ".align" => alignment = text.number()? as usize,
            word => match word.strip_prefix('.') {
                Some(ty) => element_bytes = type_bits(ty).context("unknown type of variable")? / 8,
                None => break word,
            },
        }
    };
    let mut bytes = element_bytes;
    if text.eat('[') {
        bytes *= if text.is_at(']') { 0 } else { text.number()? as usize };
        text.expect(']')?;
    }
    let mut initial = Vec::new();
    if text.eat('=') {
        text.eat('{');
        for value in text.separated(Scanner::number)? {
            initial.extend(&value.to_le_bytes()[..element_bytes]);
        }
        text.eat('}');
    }
    _ = text.eat(';') || text.eat(',');
    Ok(Variable { name, space, alignment: alignment.max(element_bytes), bytes, initial })
}

fn operand<'a>(text: &mut Scanner<'a>, scopes: &Scopes<'a>) -> Result<Operand<'a>> {
    if text.eat('{') {
        return Ok((Operand::List(text.separated(|text| operand(text, scopes))?), text.expect('}')?).0);
    }
    if text.eat('[') {
        let (parts, mut offset) = (text.separated(|text| operand(text, scopes))?, 0u64);
        while text.eat('+') {
            offset = offset.wrapping_add(text.number()?);
        }
        text.expect(']')?;
        return Ok(Operand::Address(parts, offset));
    }
    if text.is_at_number() {
        return Ok(Operand::Immediate(text.number()?));
    }
    let name = text.word();
    ensure!(!name.is_empty(), "expected an operand");
    let named = look_up(name, scopes).unwrap_or(Operand::Name(name));
    Ok(if text.eat('|') { Operand::List(vec![named, operand(text, scopes)?]) } else { named })
}

fn look_up<'a>(name: &str, scopes: &Scopes<'a>) -> Option<Operand<'a>> {
    let (prefix, digits) = name.split_at(name.trim_end_matches(|last: char| last.is_ascii_digit()).len());
    scopes.iter().rev().find_map(|scope| match (scope.get(name), scope.get(prefix)) {
        (None, Some(Operand::Register(first))) => {
            Some(Operand::Register(first + digits.parse::<usize>().ok()?))
        }
        (exact, _) => exact.cloned(),
    })
}
