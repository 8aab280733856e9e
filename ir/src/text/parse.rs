use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use crate::parallel::{Cut, Shard};
use crate::{Bucket, Function, Input, Module, Op, Rows, Type, Value};

impl FromStr for Module {
    type Err = Error;

    /// Parses and verifies.
    fn from_str(text: &str) -> Result<Self> {
        let module = parse(text)?;
        module.verify()?;
        Ok(module)
    }
}

impl FromStr for Function {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let function = parse(text)?.main;
        function.verify(&[])?;
        Ok(function)
    }
}

fn parse(text: &str) -> Result<Module> {
    let mut parser = Parser::default();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let code = line.split(';').next().unwrap_or_default();
        let is_separator = |c: char| c.is_whitespace() || ",:=()[]{".contains(c);
        let mut words = Words(code.split(is_separator).filter(|word| !word.is_empty()).rev().collect());
        parser.line(&mut words).with_context(|| format!("line {}: `{}`", index + 1, line.trim()))?;
    }
    ensure!(parser.open.is_none(), "the last function is not closed");
    let main = parser.main.context("there is no @main")?;
    Ok(Module { bucket: parser.bucket, functions: parser.functions, main })
}

#[derive(Default)]
struct Parser<'a> {
    bucket: Option<Bucket>,
    functions: Vec<Function>,
    callees: HashMap<&'a str, usize>,
    main: Option<Function>,
    open: Option<OpenFunction<'a>>,
}

#[derive(Default)]
struct OpenFunction<'a> {
    name: &'a str,
    function: Function,
    values: HashMap<&'a str, Value>,
}

impl<'a> Parser<'a> {
    fn line(&mut self, words: &mut Words<'a>) -> Result<()> {
        let Some(first) = words.0.pop() else { return Ok(()) };
        match (first, &mut self.open) {
            ("bucket", None) => {
                let phase = words.parse("`decode` or `mixed`")?;
                self.bucket =
                    Some(Bucket { phase, tokens: words.field("tokens")?, outputs: words.field("outputs")? });
            }
            ("fn", None) => {
                let open =
                    self.open.insert(OpenFunction { name: words.next("a name")?, ..Default::default() });
                while let Some(name) = words.0.pop() {
                    open.define(name, Op::Param, &[], words.ty()?)?;
                }
            }
            ("return", Some(open)) => open.function.results = open.operands(words)?,
            ("}", Some(open)) => {
                let function = std::mem::take(&mut open.function);
                let is_new = if open.name == "@main" {
                    self.main.replace(function).is_none()
                } else {
                    self.functions.push(function);
                    self.callees.insert(open.name, self.functions.len() - 1).is_none()
                };
                ensure!(is_new, "{} is defined twice", open.name);
                self.open = None;
            }
            (name, Some(open)) => {
                let type_words = words.0.len().min(3);
                let ty = Words(words.0.drain(..type_words).collect()).ty()?;
                let op = words.op(&self.callees)?;
                let operands = open.operands(words)?;
                open.define(name, op, &operands, ty)?;
            }
            (_, None) => bail!("expected `fn` or `bucket`"),
        }
        words.0.last().map_or(Ok(()), |extra| Err(anyhow!("unexpected `{extra}`")))
    }
}

impl<'a> OpenFunction<'a> {
    fn define(&mut self, name: &'a str, op: Op, operands: &[Value], ty: Type) -> Result<()> {
        ensure!(name.starts_with('%'), "a value's name starts with `%`, unlike `{name}`");
        let value = self.function.push(op, operands, ty);
        ensure!(self.values.insert(name, value).is_none(), "{name} is defined twice");
        Ok(())
    }

    fn operands(&mut self, words: &mut Words) -> Result<Vec<Value>> {
        let operand = |word: &str| match word.parse::<f32>() {
            Ok(constant) => Ok(self.function.push(Op::Const(constant.into()), &[], Type::SCALAR)),
            Err(_) => self.values.get(word).copied().with_context(|| format!("{word} is not defined")),
        };
        words.0.drain(..).rev().map(operand).collect()
    }
}

/// The rest of a line, last word first.
struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    fn next(&mut self, expected: &str) -> Result<&'a str> {
        self.0.pop().with_context(|| format!("expected {expected}"))
    }

    fn parse<T: FromStr>(&mut self, expected: &str) -> Result<T> {
        let word = self.next(expected)?;
        word.parse().map_err(|_| anyhow!("expected {expected}, not `{word}`"))
    }

    fn field<T: FromStr>(&mut self, key: &str) -> Result<T> {
        ensure!(self.0.pop() == Some(key), "expected `{key}=`");
        self.parse(&format!("a value of `{key}`"))
    }

    fn ty(&mut self) -> Result<Type> {
        let dtype = self.parse("a type such as bf16[tokens,64]")?;
        let rows = match self.next("rows")? {
            "tokens" => Rows::Tokens,
            "outputs" => Rows::Outputs,
            "cached" => Rows::Cached,
            count => Rows::Fixed(Words(vec![count]).parse("`tokens`, `outputs`, `cached` or a row count")?),
        };
        Ok(Type::new(dtype, rows, self.parse("a column count")?))
    }

    fn shard(&mut self) -> Result<Shard> {
        let axis = self.parse("`rows` or `columns`")?;
        let (start, width) = (self.field("start")?, self.field("width")?);
        Ok(Shard {
            axis,
            cut: Cut { start, width, period: self.field("period")?, sharing: self.field("sharing")? },
        })
    }

    fn op(&mut self, callees: &HashMap<&str, usize>) -> Result<Op> {
        Ok(match self.next("an op")? {
            "input" if self.0.pop_if(|word| *word == "longer_than").is_some() => {
                Op::Input(Input::LongerThan(self.field("tokens")?))
            }
            "input" => Op::Input(self.parse("`token_ids`, `positions`, `output_rows` or `longer_than`")?),
            "weight" => {
                let name = percent_encoding::percent_decode_str(self.next("a name")?).decode_utf8()?;
                Op::Weight(name.into(), (!self.0.is_empty()).then(|| self.shard()).transpose()?)
            }
            "cache" => Op::Cache(self.parse("a cache's number")?),
            "table" => {
                let values = (0..self.0.len()).map(|_| self.parse::<f32>("a number").map(Into::into));
                Op::Table(values.collect::<Result<_>>()?)
            }
            "concat" => Op::Concat,
            "dequantise" => Op::Dequantise {
                group: self.field("group")?,
                height: if self.0.last() == Some(&"height") { self.field("height")? } else { 1 },
            },
            "slice" => Op::Slice { start: self.field("start")?, width: self.field("width")? },
            "rope" => Op::Rope { head: self.field("head")? },
            "permute" => Op::Permute,
            "gather" => Op::Gather,
            "linear" => Op::Linear,
            "route" => Op::Route { top: self.field("top")?, normalise: self.field("normalise")? },
            "experts" => Op::Experts { count: self.field("count")?, width: self.field("width")? },
            "append" => Op::Append { head: self.field("head")? },
            "attention" => Op::Attention {
                head: self.field("head")?,
                scale: self.field::<f32>("scale")?.into(),
                window: (self.0.last() == Some(&"window")).then(|| self.field("window")).transpose()?,
            },
            "call" => {
                let name = self.next("a function")?;
                Op::Call(*callees.get(name).with_context(|| format!("{name} is not defined above"))?)
            }
            "result" => Op::Result(self.field("index")?),
            name if let Ok(kind) = name.parse() => Op::Collective { kind, ranks: self.field("ranks")? },
            name => match name.parse() {
                Ok(kind) => Op::Reduce { kind, group: self.field("group")? },
                Err(_) => (name.parse().map(Op::Unary))
                    .or_else(|_| name.parse().map(Op::Binary))
                    .map_err(|_| anyhow!("there is no op `{name}`"))?,
            },
        })
    }
}
