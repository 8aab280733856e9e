use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use crate::parallel::{Cut, Shard};
use crate::{Bucket, Function, Module, Op, Rows, Scalar, Type, Value};

impl Display for Module {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let Some(bucket) = self.bucket {
            writeln!(f, "bucket {bucket}\n")?;
        }
        for (index, function) in self.functions.iter().enumerate() {
            function.write(f, &format!("f{index}"))?;
            writeln!(f)?;
        }
        self.main.fmt(f)
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.write(f, "main")
    }
}

impl Function {
    /// How the text form spells each value. Parameters are numbered first, and constants stand in line.
    pub fn value_names(&self) -> Vec<String> {
        let (mut params, mut others) = (0.., self.params().count()..);
        let name = |op: &Op| match op {
            Op::Const(value) => value.to_string(),
            Op::Param => format!("%{}", params.next().unwrap_or_default()),
            _ => format!("%{}", others.next().unwrap_or_default()),
        };
        self.nodes().map(|(_, node)| &node.op).map(name).collect()
    }

    fn write(&self, f: &mut Formatter, name: &str) -> fmt::Result {
        let names = self.value_names();
        let list = |values: &[Value]| values.iter().map(|value| &names[value.index()]).join(", ");
        let params =
            self.params().map(|param| format!("{}: {}", names[param.index()], self[param].ty)).join(", ");
        writeln!(f, "fn @{name}({params}) {{")?;
        for (value, node) in self.nodes().filter(|(_, node)| !matches!(node.op, Op::Param | Op::Const(_))) {
            let gap = if node.operands.is_empty() { "" } else { " " };
            writeln!(
                f,
                "  {} = {}{gap}{} : {}",
                names[value.index()],
                node.op,
                list(&node.operands),
                node.ty
            )?;
        }
        writeln!(f, "  return {}\n}}", list(&self.results))
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Op::Param => write!(f, "param"),
            Op::Input(input) => write!(f, "input {input}"),
            Op::Weight(name, None) => write!(f, "weight {}", escape(name)),
            Op::Weight(name, Some(Shard { axis, cut: Cut { start, width, period, sharing } })) => write!(
                f,
                "weight {} {axis} start={start} width={width} period={period} sharing={sharing}",
                escape(name)
            ),
            Op::Cache(index) => write!(f, "cache {index}"),
            Op::Table(values) => write!(f, "table {}", values.iter().join(" ")),
            Op::Const(value) => write!(f, "{value}"),
            Op::Concat => write!(f, "concat"),
            Op::Dequantise { group, height: 1 } => write!(f, "dequantise group={group}"),
            Op::Dequantise { group, height } => write!(f, "dequantise group={group} height={height}"),
            Op::Unary(op) => write!(f, "{op}"),
            Op::Binary(op) => write!(f, "{op}"),
            Op::Reduce { kind, group } => write!(f, "{kind} group={group}"),
            Op::Slice { start, width } => write!(f, "slice start={start} width={width}"),
            Op::Rope { head } => write!(f, "rope head={head}"),
            Op::Permute => write!(f, "permute"),
            Op::Gather => write!(f, "gather"),
            Op::Linear => write!(f, "linear"),
            Op::Route { top, normalise } => write!(f, "route top={top} normalise={normalise}"),
            Op::Experts { count, width } => write!(f, "experts count={count} width={width}"),
            Op::Append { head } => write!(f, "append head={head}"),
            Op::Attention { head, scale, window } => {
                write!(f, "attention head={head} scale={scale}")?;
                window.map_or(Ok(()), |window| write!(f, " window={window}"))
            }
            Op::Collective { kind, ranks } => write!(f, "{kind} ranks={ranks}"),
            Op::Call(callee) => write!(f, "call @f{callee}"),
            Op::Result(index) => write!(f, "result index={index}"),
        }
    }
}

/// Percent-encodes whatever could be taken for syntax.
fn escape(name: &str) -> impl Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b'/');
    percent_encoding::utf8_percent_encode(name, RESERVED)
}

impl Display for Scalar {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{:?}", self.get())
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}[{},{}]", self.dtype, self.rows, self.cols)
    }
}

impl Display for Rows {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Rows::Tokens => write!(f, "tokens"),
            Rows::Outputs => write!(f, "outputs"),
            Rows::Cached => write!(f, "cached"),
            Rows::Fixed(rows) => write!(f, "{rows}"),
        }
    }
}

impl Display for Bucket {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} tokens={} outputs={}", self.phase, self.tokens, self.outputs)
    }
}
