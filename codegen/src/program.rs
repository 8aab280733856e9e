//! The generated half of a kernel: a struct of its operands' addresses, whose constants and row functions a
//! hand-written main loop uses.

use std::collections::BTreeSet;
use std::fmt::Display;

use ingot_ir::launch::Launch;
use ingot_ir::{DType, Function, Numerics, Op, Rows, Value};
use itertools::Itertools;

use crate::emit::{MOST_LANES, Purpose, RowFunction, Scope, indented, parameter, row_function};

/// A translation unit and one launch of it, whose `cubin` is not yet known.
#[derive(Clone, Debug)]
pub struct Source {
    pub text: String,
    pub launch: Launch,
}

/// The hand-written half of a kernel.
pub struct MainLoop {
    pub header: &'static str,
    /// The function to call, with its template arguments.
    pub call: String,
    /// Declarations that those arguments name.
    pub declarations: String,
    /// How many blocks should fit on a multiprocessor, which caps their registers.
    pub resident_blocks: usize,
    pub launch: Launch,
}

pub struct Program<'a> {
    kernel: &'a Function,
    statistics: Vec<Value>,
    lines: Vec<String>,
}

impl<'a> Program<'a> {
    pub fn new(kernel: &'a Function) -> Self {
        let arguments = kernel.params().map(|param| (parameter(param), kernel[param].ty));
        let results = kernel
            .results
            .iter()
            .enumerate()
            .map(|(index, &result)| (format!("out{index}"), kernel[result].ty));
        let lines =
            arguments.chain(results).map(|(name, ty)| format!("{}* {name};  // {ty}", ty.dtype)).collect();
        let mut program = Self { kernel, statistics: Vec::new(), lines };

        let vectors = kernel.params().filter(|&param| kernel[param].ty.rows == Rows::Fixed(1));
        let prefetches = vectors
            .map(|vector| format!("prefetch_vector<{}>({});", kernel[vector].ty.cols, parameter(vector)));
        program.method("void prefetch()", prefetches);
        program
    }

    /// A program whose main loop asks for its row count and runs its row statistics.
    pub fn over_rows(kernel: &'a Function) -> Self {
        Self::over_tiles(kernel, Numerics::Fast)
    }

    /// The same for a main loop whose blocks have another shape in each bucket.
    pub fn over_tiles(kernel: &'a Function, numerics: Numerics) -> Self {
        let mut program = Self::new(kernel);
        let count = if kernel.extent() == Rows::Outputs { "outputs" } else { "tokens" };
        program.method("int rows(const Step& step)", [format!("return step.header->{count};")]);

        let mut calls = Vec::new();
        let mut unsynchronised = BTreeSet::new();
        for value in statistics(kernel) {
            let Op::Reduce { kind, group } = kernel[value].op else { continue };
            if !kernel.ancestors(&[value]).is_disjoint(&unsynchronised) {
                calls.push("rows.sync();".to_owned());
                unsynchronised.clear();
            }
            let scope = Scope { lanes_cooperate: false, ..program.scope() };
            let function = row_function(scope, Purpose::Return(kernel[value].operands[0]), group, MOST_LANES);
            let index = program.statistics.len();
            calls.push(format!(
                "reduce_rows<op::{kind}, {group}, {}, {}>(rows, {index}, [&](int row, u32 col) {{",
                function.lanes,
                numerics == Numerics::BatchInvariant
            ));
            calls.extend(indented(function.body).chain(["});".into()]));
            unsynchronised.insert(value);
            program.statistics.push(value);
        }
        program.constant("STATISTICS", program.statistics.len());
        program.template("class R", "void statistics(const Step& step, const R& rows)", calls);
        program
    }

    pub fn scope(&self) -> Scope<'_> {
        Scope {
            kernel: self.kernel,
            statistics: &self.statistics,
            taps: &[],
            lanes_cooperate: true,
            rounds_anchor: false,
        }
    }

    pub fn line(&mut self, line: String) {
        self.lines.push(line);
    }

    pub fn constant(&mut self, name: &str, value: impl Display) {
        self.line(format!("static constexpr auto {name} = {value};"));
    }

    /// Adds a method that returns the address of a parameter.
    pub fn address(&mut self, name: &str, param: Value) {
        self.line(format!("INLINE const auto* {name}() const {{ return {}; }}", parameter(param)));
    }

    /// Adds a row function, and a constant for its vector width.
    pub fn row_function(&mut self, name: &str, purpose: Purpose, width: usize, most_lanes: usize) {
        // Half a byte is slow to store.
        let stores_fp4 =
            self.kernel.results.iter().any(|&result| self.kernel[result].ty.dtype == DType::E2M1);
        let most_lanes = if stores_fp4 { most_lanes.max(2) } else { most_lanes };
        let RowFunction { lanes, body, .. } = row_function(self.scope(), purpose, width, most_lanes);
        self.method(&format!("auto {name}(const Step& step, int row, u32 col)"), body);
        self.constant(&format!("{}_LANES", name.to_uppercase()), lanes);
    }

    pub fn method(&mut self, signature: &str, body: impl IntoIterator<Item = String>) {
        self.define(format!("INLINE {signature}"), body);
    }

    pub fn template(&mut self, parameter: &str, signature: &str, body: impl IntoIterator<Item = String>) {
        self.define(format!("template <{parameter}> INLINE {signature}"), body);
    }

    fn define(&mut self, head: String, body: impl IntoIterator<Item = String>) {
        self.lines.extend(
            [String::new(), format!("{head} const {{")].into_iter().chain(indented(body)).chain(["}".into()]),
        );
    }

    /// Joins the two halves. The kernel is named after its main loop and its ops, for profilers.
    pub fn finish(self, main_loop: MainLoop) -> Source {
        let MainLoop { header, call, declarations, resident_blocks, launch } = main_loop;
        let ops = self.kernel.nodes().filter(|(_, node)| !node.operands.is_empty() && !node.op.is_anchor());
        let words = ops.map(|(_, node)| node.op.to_string()).chain([call.clone()]);
        let entry =
            words.filter_map(|text| Some(text.split([' ', '<']).next()?.to_owned())).unique().join("_");
        let maps = (0..launch.maps.len()).map(|index| format!("map{index}")).collect_vec();
        let map_parameters =
            maps.iter().map(|map| format!(", const __grid_constant__ TensorMap {map}")).join("");
        let text = format!(
            "{ir}\n#include \"{header}\"\n\n{declarations}struct Program {{\n{members}\n}};\n\n\
             extern \"C\" __global__ __launch_bounds__({threads}, {resident_blocks})\n\
             void {entry}(const __grid_constant__ Step step, const __grid_constant__ Program program{map_parameters}) {{\n  \
               {call}(step, program{map_arguments});\n}}\n",
            ir = self.kernel.to_string().lines().map(|line| format!("// {line}")).join("\n"),
            members = indented(self.lines).join("\n"),
            threads = launch.threads,
            map_arguments = maps.iter().map(|map| format!(", {map}")).join(""),
        );
        Source { text, launch: Launch { entry, ..launch } }
    }
}

/// The reductions of whole rows that do not wait for the anchor.
pub fn statistics(kernel: &Function) -> Vec<Value> {
    let follows_anchor =
        |value: Value| kernel.anchor().is_some_and(|anchor| kernel.ancestors(&[value]).contains(&anchor));
    let is_whole_row =
        |value: Value| matches!(kernel[value].op, Op::Reduce { .. }) && kernel[value].ty.cols == 1;
    kernel.values().filter(|&value| is_whole_row(value) && !follows_anchor(value)).collect()
}
