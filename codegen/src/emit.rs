//! The one emitter of generated code. Prologues, epilogues, statistics and loop kernels are all row functions,
//! as kernels/cuda/rows.cuh describes them.
//!
//! It works backwards from what is wanted: each op asks its operands for the columns that it needs, down to
//! loads, row statistics and the anchor's result. Values of the 16-bit types stay in f32 until they are stored,
//! which is both faster and closer to exact than rounding after every op.

use std::collections::HashMap;

use ingot_ir::fused::Pairing;
use ingot_ir::{DType, Function, Op, Reduce, Rows, Type, Value};
use itertools::Itertools;

use crate::column::Column;

/// Sixteen bytes of a 16-bit type.
pub const MOST_LANES: usize = 8;

/// What a row function may draw on.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub kernel: &'a Function,
    /// The whole-row reductions that the kernel computes beforehand, in order.
    pub statistics: &'a [Value],
    /// Where each tap of a matmul's tile starts.
    pub taps: &'a [usize],
    /// Whether neighbouring lanes run the function on neighbouring columns, and so can reduce them together.
    pub lanes_cooperate: bool,
    /// Whether to round the anchor's result, as some main loops do and others do not.
    pub rounds_anchor: bool,
}

/// What a row function does with its values.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Return(Value),
    /// Stores these results of the kernel.
    Store(&'a [Value]),
}

pub struct RowFunction {
    /// How many columns one call covers.
    pub lanes: usize,
    /// How many loads each call holds until its closure runs. Calls share those of single numbers.
    pub loads: usize,
    /// The statements of a function of `step`, `row` and `col`.
    pub body: Vec<String>,
}

/// Emits a function over `width` columns, with the widest vectors up to `most_lanes` that stay aligned.
pub fn row_function(scope: Scope, purpose: Purpose, width: usize, most_lanes: usize) -> RowFunction {
    let mut emitter = Emitter::new(scope, most_lanes);
    emitter.require_multiple(width, &Column::Own);
    match purpose {
        Purpose::Return(value) => {
            let name = emitter.value(value, &Column::Own);
            emitter.steps.push(format!("return {name};"));
        }
        Purpose::Store(results) => results.iter().for_each(|&result| emitter.store(result, width)),
    }
    if emitter.is_misaligned {
        return row_function(scope, purpose, width, most_lanes / 2);
    }
    let closure = ["return [=](const auto& inputs) {".to_owned()].into_iter().chain(indented(emitter.steps));
    RowFunction {
        lanes: most_lanes,
        loads: emitter.loads.len() - emitter.scalars,
        body: emitter.loads.into_iter().chain(closure).chain(["};".into()]).collect(),
    }
}

pub fn indented(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| if line.is_empty() { line } else { format!("  {line}") })
}

/// The program's member that holds a parameter's address. Parameters come first in a kernel.
pub fn parameter(param: Value) -> String {
    format!("in{}", param.index())
}

/// The address of a column of an activation, in the row function's row.
fn element(matrix: &str, ty: Type, at: &Column) -> String {
    let index = format!("u64(row) * {} + {at}", ty.cols);
    if ty.dtype == DType::E2M1 {
        format!("Fp4Address{{{matrix}, {index}}}")
    } else {
        format!("{matrix} + {index}")
    }
}

/// Writes any f32 exactly.
pub fn literal(value: f32) -> String {
    if value.is_finite() { format!("{value:?}f") } else { format!("__uint_as_float({:#x})", value.to_bits()) }
}

/// How many columns a row function that stores `value` should run over: more than the value has if it comes
/// from reducing groups, so that the lanes can share each group.
pub fn natural_width(scope: Scope, value: Value) -> usize {
    let node = &scope.kernel[value];
    match node.op {
        Op::Reduce { .. } if !scope.statistics.contains(&value) => scope.kernel[node.operands[0]].ty.cols,
        Op::Unary(_) | Op::Binary(_) => {
            let as_wide =
                node.operands.iter().filter(|&&operand| scope.kernel[operand].ty.cols == node.ty.cols);
            as_wide.unique().map(|&operand| natural_width(scope, operand)).max().unwrap_or(node.ty.cols)
        }
        _ => node.ty.cols,
    }
}

struct Emitter<'a> {
    scope: Scope<'a>,
    lanes: usize,
    /// Runs as soon as the function is called.
    loads: Vec<String>,
    /// How many of those are of weights that are a single number.
    scalars: usize,
    /// Runs in the closure that it returns.
    steps: Vec<String>,
    known: HashMap<(Value, Column), String>,
    variables: usize,
    /// How many serial reductions enclose the code being emitted.
    depth: usize,
    is_misaligned: bool,
}

impl<'a> Emitter<'a> {
    fn new(scope: Scope<'a>, lanes: usize) -> Self {
        let (loads, steps, known) = Default::default();
        Self { scope, lanes, loads, steps, known, scalars: 0, variables: 0, depth: 0, is_misaligned: false }
    }

    fn store(&mut self, result: Value, width: usize) {
        let kernel = self.scope.kernel;
        let group = width / kernel[result].ty.cols;
        let at = self.broadcast(result, width, &Column::Own);
        let value = self.value(result, &at);
        if !matches!(kernel[result].op, Op::Append { .. }) {
            let index = kernel.results.iter().position(|&other| other == result).unwrap_or_default();
            let once = if group > 1 { format!("if (col % {group} == 0) ") } else { String::new() };
            let lanes = self.lanes_at(&at);
            let address = element(&format!("out{index}"), kernel[result].ty, &at);
            self.steps.push(format!("{once}store<{lanes}>({address}, {value});"));
        }
    }

    /// The name of a variable that holds `value` at this column.
    fn value(&mut self, value: Value, at: &Column) -> String {
        let node = &self.scope.kernel[value];
        if let Op::Const(constant) = node.op {
            return format!("Vec<1>{{{}}}", literal(constant.get()));
        }
        let is_uniform =
            node.ty.cols == 1 && natural_width(self.scope, value) == 1 && !self.reads_anchor(value);
        let at = if is_uniform { &Column::Only } else { at };
        if let Some(name) = self.known.get(&(value, at.clone())) {
            return name.clone();
        }
        self.require_multiple(node.ty.cols, at);
        let name = match node.op {
            Op::Slice { start, .. } => {
                self.require_multiple(start, at);
                self.value(node.operands[0], &at.shifted(start))
            }
            Op::Append { head } => {
                let row = self.value(node.operands[1], at);
                let address = self.cache_address(node.operands[0], head, at);
                self.steps.push(format!("store<{}>({address}, {row});", self.lanes_at(at)));
                row
            }
            Op::Param if node.ty == Type::SCALAR => {
                self.scalars += usize::from(self.depth == 0);
                let packed = self.load(format!("fetch_scalar({})", parameter(value)));
                self.define(format!("widen({packed})"))
            }
            Op::Param | Op::Gather => {
                let address = self.address(value, at);
                let packed = self.load(format!("fetch<{}>({address})", self.lanes_at(at)));
                self.define(format!("widen({packed})"))
            }
            _ => {
                let exact = self.compute(value, at);
                self.define(match node.ty.dtype {
                    DType::E4M3 => format!("round_to_fp8({exact})"),
                    DType::E2M1 => format!("round_to_fp4({exact})"),
                    _ => exact,
                })
            }
        };
        self.known.insert((value, at.clone()), name.clone());
        name
    }

    /// An expression for the op's result.
    fn compute(&mut self, value: Value, at: &Column) -> String {
        let node = &self.scope.kernel[value];
        match node.op {
            Op::Unary(_) | Op::Binary(_) => {
                let operand = |&operand: &Value| {
                    let at = self.broadcast(operand, node.ty.cols, at);
                    self.value(operand, &at)
                };
                format!("op::{}({})", node.op, node.operands.iter().map(operand).join(", "))
            }
            Op::Reduce { kind, group } => self.reduce(value, kind, group, at),
            Op::Rope { head } => {
                let half = self.scope.kernel[node.operands[1]].ty.cols;
                [head, half].into_iter().for_each(|extent| self.require_multiple(extent, at));
                let partner = Column::Partner(at.clone().into(), Pairing { head, half });
                let angle = Column::Repeated(Column::Repeated(at.clone().into(), head).into(), half);
                let reads = [(0, at), (0, &partner), (1, &angle), (2, &angle)];
                let arguments = reads.map(|(operand, at)| self.value(node.operands[operand], at)).join(", ");
                format!("rotate<{head}, {half}>({at}, {arguments})")
            }
            Op::Permute => {
                let (order, last) = (self.value(node.operands[1], at), node.ty.cols - 1);
                let member = self.member(node.operands[0], &Column::Only, 1);
                format!("permute<{last}>({order}, {member})")
            }
            Op::Linear | Op::Experts { .. } | Op::Attention { .. } => {
                let (col, shift) = at.unshifted();
                let tap = self.scope.taps.iter().position(|&tap| tap == shift).unwrap_or_default();
                let result = format!("anchor<{}>(inputs, row, {tap}, {col})", self.lanes_at(at));
                if self.scope.rounds_anchor {
                    format!("round_to<{}>({result})", node.ty.dtype)
                } else {
                    result
                }
            }
            _ => unreachable!("`{}` is not part of a kernel", node.op),
        }
    }

    fn reduce(&mut self, value: Value, kind: Reduce, size: usize, at: &Column) -> String {
        let operand = self.scope.kernel[value].operands[0];
        if let Some(index) = self.scope.statistics.iter().position(|&statistic| statistic == value) {
            return format!("statistic<op::{kind}, {size}>(inputs, {index}, row)");
        }
        let fits_a_warp = size.is_power_of_two() && (self.lanes..=32 * self.lanes).contains(&size);
        if let Column::Group(member, group) = at
            && (self.scope.lanes_cooperate && fits_a_warp && *group == size && member.lines_up_with(size))
        {
            return format!("reduce_lanes<op::{kind}, {size}>(inputs, {})", self.value(operand, member));
        }

        self.require_multiple(1, at);
        format!("reduce_serially<op::{kind}, {size}>({})", self.member(operand, at, size))
    }

    /// A lambda that gives one column of `value`, by its index in a group.
    fn member(&mut self, value: Value, group: &Column, size: usize) -> String {
        let (outer_steps, outer_known) = (std::mem::take(&mut self.steps), self.known.clone());
        self.depth += 1;
        let depth = self.depth;
        let member = self.value(value, &Column::Member { group: group.clone().into(), size, depth });
        self.depth -= 1;
        self.known = outer_known;
        let body = std::mem::replace(&mut self.steps, outer_steps).join(" ");
        format!("[&](u32 i{depth}) {{ {body} return {member}; }}")
    }

    /// Where an elementwise op over `width` columns reads `operand`.
    fn broadcast(&mut self, operand: Value, width: usize, at: &Column) -> Column {
        let ty = self.scope.kernel[operand].ty;
        if ty.cols == width {
            at.clone()
        } else if ty.is_activation() {
            self.require_multiple(width / ty.cols, at);
            at.group(width / ty.cols)
        } else {
            Column::Repeated(at.clone().into(), ty.cols)
        }
    }

    /// The address of a parameter's element, or of a gathered one.
    fn address(&mut self, value: Value, at: &Column) -> String {
        let kernel = self.scope.kernel;
        let (node, cols) = (&kernel[value], kernel[value].ty.cols);
        match (&node.operands[..], node.ty.rows) {
            (&[table, index], _) => {
                format!("{} + u64({}[row]) * {cols} + {at}", parameter(table), parameter(index))
            }
            (_, Rows::Fixed(_)) => format!("{} + {at}", parameter(value)),
            (_, Rows::Cached) => {
                let Some(&Op::Attention { head, .. }) = kernel.anchor().map(|anchor| &kernel[anchor].op)
                else {
                    unreachable!("only attention reads a cache")
                };
                self.cache_address(value, head, at)
            }
            _ => element(&parameter(value), node.ty, at),
        }
    }

    fn cache_address(&mut self, cache: Value, head: usize, at: &Column) -> String {
        self.require_multiple(head, at);
        let (slot, cols) = (self.load("step.slots[row]".into()), self.scope.kernel[cache].ty.cols);
        format!("{} + cache_offset<{cols}, {head}>({slot}, {at})", parameter(cache))
    }

    fn reads_anchor(&self, value: Value) -> bool {
        let kernel = self.scope.kernel;
        kernel.anchor().is_some_and(|anchor| kernel.ancestors(&[value]).contains(&anchor))
    }

    fn lanes_at(&self, at: &Column) -> usize {
        if at.is_vector() { self.lanes } else { 1 }
    }

    /// Notes that vectors at this column must not straddle multiples of `extent`.
    fn require_multiple(&mut self, extent: usize, at: &Column) {
        self.is_misaligned |= !extent.is_multiple_of(self.lanes_at(at));
    }

    fn load(&mut self, expression: String) -> String {
        if self.depth > 0 {
            return self.define(expression);
        }
        let name = format!("load{}", self.loads.len());
        self.loads.push(format!("const auto {name} = {expression};"));
        name
    }

    fn define(&mut self, expression: String) -> String {
        let name = format!("v{}", self.variables);
        self.variables += 1;
        self.steps.push(format!("const auto {name} = {expression};"));
        name
    }
}
