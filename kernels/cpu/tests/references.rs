//! Each kernel against a plain reference, at sizes that leave every loop a remainder.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ingot_cpu_kernels::attention::{Attention, Cache, Role, Span};
use ingot_cpu_kernels::linear::{Groups, PackedMatrix, Packing};
use ingot_cpu_kernels::{Buffer, InstructionSet, Strided, Threads, convert, row};
use ingot_ir::interpret::{Matrix, random_matrix, relative_error};
use ingot_ir::plan::{CacheLayout, PAGE_TOKENS};
use ingot_ir::{Binary, DType, Reduce, Rows, Type, Unary};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn random(name: &str, dtype: DType, rows: usize, cols: usize) -> Matrix {
    random_matrix(name, Type::new(dtype, Rows::Tokens, cols), rows)
}

/// Every float type on every instruction set that this processor has.
fn variants() -> impl Iterator<Item = (InstructionSet, DType)> {
    InstructionSet::available().flat_map(|instructions| FLOATS.map(|dtype| (instructions, dtype)))
}

fn poisoned(bytes: usize) -> Buffer {
    Buffer::new(bytes, true).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn conversions_round_as_the_ir_does() {
    let mut rng = fastrand::Rng::with_seed(0);
    let ties = (0..=u32::from(u16::MAX)).map(|high| high << 16 | 0x8000);
    let edges = [0x7f80_0000, 0x7f80_0001, u32::MAX];
    let bits = ties.chain(edges).chain((0..100_000).map(|_| rng.u32(..)));
    let values: Vec<f32> = bits.map(f32::from_bits).collect();
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    for dtype in FLOATS {
        let (mut rounded, mut reloaded, mut words) = (values.clone(), values.clone(), values.clone());
        let stored = &mut cast_slice_mut(&mut words)[..values.len() * dtype.bytes()];
        convert::round(dtype, &mut rounded);
        convert::narrow(dtype, &values, stored);
        convert::widen(dtype, stored, &mut reloaded);
        for ((&value, rounded), reloaded) in values.iter().zip(rounded).zip(reloaded) {
            assert!(same(rounded, dtype.round(value)) && same(reloaded, rounded), "{value} in {dtype}");
        }
    }
}

#[test]
fn unary_ops_and_reductions_match_the_ir() {
    use Unary::*;
    let x: Vec<f32> = (0..111).map(|step| step as f32 * 0.21 - 11.0).collect();
    let mut out = vec![f32::NAN; x.len()];
    for op in [Cast, Neg, Exp, Rsqrt, Sigmoid, Tanh, Erf, Sin, Cos] {
        row::unary(op, &x, &mut out);
        for (expected, actual) in x.iter().map(|&x| op.apply(x)).zip(&out) {
            let is_close = (actual - expected).abs() <= 4e-7 * expected.abs();
            assert!(is_close || (actual.is_nan() && expected.is_nan()), "{op}: {actual} for {expected}");
        }
    }
    for kind in [Reduce::Mean, Reduce::Peak] {
        for group in [1, 3, 37, 111] {
            let expected: Vec<f32> = x.chunks(group).map(|run| kind.apply(run)).collect();
            row::reduce(kind, &x, &mut out[..expected.len()]);
            assert_eq!(out[..expected.len()], expected);
        }
    }
}

#[test]
fn binary_ops_broadcast_on_either_side() {
    const WIDTH: usize = 57;
    let types = [1, 3, 19, WIDTH].map(|cols| [Rows::Tokens, Rows::Fixed(1)].map(|rows| (rows, cols)));
    for (rows, cols) in types.concat() {
        let narrow = Type::new(DType::F32, rows, cols);
        for sides in [[narrow, Type { cols: WIDTH, ..narrow }], [Type { cols: WIDTH, ..narrow }, narrow]] {
            let values = [0, 1].map(|side| random_matrix(&side.to_string(), sides[side], 1).remove(0));
            let operand =
                |side: usize| row::Operand { values: &values[side], stretches: rows == Rows::Tokens };
            let read = |side: usize, col| values[side][sides[side].broadcast_column(col, WIDTH)];
            for op in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max] {
                let mut out = [f32::NAN; WIDTH];
                row::binary(op, operand(0), operand(1), &mut out);
                assert_eq!(out, std::array::from_fn(|col| op.apply(read(0, col), read(1, col))));
            }
        }
    }
}

#[test]
fn a_matmul_is_accurate_and_the_same_in_any_batch() {
    for ((instructions, dtype), (outputs, cols)) in
        variants().flat_map(|variant| [(1, 1), (17, 33), (163, 70)].map(|shape| (variant, shape)))
    {
        let (weight, x) = (random("w", dtype, outputs, cols), random("x", dtype, 101, cols));
        let read = |rows: Range<usize>, bytes: &mut [u8]| {
            convert::narrow(dtype, &weight[rows].concat(), bytes);
            Ok(())
        };
        let packing = Packing::new(instructions, dtype, outputs, cols);
        let packed = PackedMatrix::new(packing, poisoned(packing.bytes()), &read).unwrap();
        for (index, expected) in weight.iter().enumerate() {
            let (first, mut unpacked) = (index % cols, vec![f32::NAN; cols]);
            packed.read_row(index, first, &mut unpacked[first..]);
            assert_eq!(unpacked[first..], expected[first..]);
        }

        let (input_type, stride) = (packing.input_type(), packing.input_cols());
        let mut input = vec![0.0f32; x.len() * stride];
        for (row, input) in x.iter().zip(input.chunks_exact_mut(stride)) {
            convert::narrow(input_type, row, &mut cast_slice_mut(input)[..cols * input_type.bytes()]);
        }
        let multiply = |rows: Range<usize>, first: usize| -> Matrix {
            let panels = packing.whole_panels(first..outputs);
            let mut sums = vec![f32::NAN; rows.len() * panels.len()];
            packed.multiply(
                Strided { floats: &input, stride }.skip(rows.start, 0),
                panels.clone(),
                &mut sums,
            );
            sums.chunks(panels.len())
                .map(|row| row[first - panels.start..outputs - panels.start].to_vec())
                .collect()
        };
        let all = multiply(0..x.len(), 0);
        let expected = x.iter().map(|x| weight.iter().map(|w| dot(x, w) as f32).collect()).collect();
        assert!(relative_error(&all, &expected) < 1e-6);
        for rows in (0..14).chain([49, 50]) {
            let first = rows * 7 % outputs;
            let expected: Matrix = all[7..7 + rows].iter().map(|row| row[first..].to_vec()).collect();
            assert_eq!(
                multiply(7..7 + rows, first),
                expected,
                "{rows} rows of {dtype} with {instructions:?}"
            );
        }
    }
}

#[test]
fn a_quantised_matmul_is_accurate_and_the_same_in_any_batch() {
    const OUTPUTS: usize = 77;
    const COLS: usize = 104;
    const GROUP: usize = 32;
    for ((instructions, float), dtype) in
        variants().flat_map(|variant| [DType::E4M3, DType::U4].map(|dtype| (variant, dtype)))
    {
        let pack = |dtype, matrix: &Matrix| {
            let read = |rows: Range<usize>, bytes: &mut [u8]| {
                let values = matrix[rows].concat();
                let word = |codes: &[f32]| {
                    codes
                        .iter()
                        .zip(DType::NIBBLES)
                        .map(|(&code, nibble)| (code as u32) << (4 * nibble))
                        .sum::<u32>()
                };
                match dtype {
                    DType::U4 => bytes.copy_from_slice(&Vec::from_iter(
                        values.chunks(8).flat_map(|codes| word(codes).to_le_bytes()),
                    )),
                    _ => convert::narrow(dtype, &values, bytes),
                }
                Ok(())
            };
            let packing = Packing::new(instructions, dtype, OUTPUTS, matrix[0].len());
            (packing, PackedMatrix::new(packing, poisoned(packing.bytes()), &read).unwrap())
        };
        let (codes, x) = (random("w", dtype, OUTPUTS, COLS), random("x", float, 9, COLS));
        let [scales, zeros] =
            ["scales", "zeros"].map(|name| random(name, float, OUTPUTS, COLS.div_ceil(GROUP)));
        let [(packing, packed), (_, packed_scales), (_, packed_zeros)] =
            [pack(dtype, &codes), pack(float, &scales), pack(float, &zeros)];
        let has_zeros = dtype == DType::U4;
        let groups =
            Groups { size: GROUP, scales: &packed_scales, zeros: has_zeros.then_some(&packed_zeros) };
        let multiply = |rows: usize| -> Matrix {
            let panels = packing.whole_panels(0..OUTPUTS);
            let mut sums = vec![f32::NAN; rows * panels.len()];
            packed.multiply_codes(
                Strided { floats: &x.concat(), stride: COLS },
                panels.clone(),
                Some(groups),
                &mut sums,
            );
            sums.chunks(panels.len()).map(|row| row[..OUTPUTS].to_vec()).collect()
        };

        let weight = |row: usize, col: usize| {
            (codes[row][col] - if has_zeros { zeros[row][col / GROUP] } else { 0.0 })
                * scales[row][col / GROUP]
        };
        let weights: Matrix =
            (0..OUTPUTS).map(|row| (0..COLS).map(|col| weight(row, col)).collect()).collect();
        let (all, expected) = (
            multiply(x.len()),
            x.iter().map(|x| weights.iter().map(|w| dot(x, w) as f32).collect()).collect(),
        );
        assert!(relative_error(&all, &expected) < 1e-6, "{dtype} with {instructions:?}");
        (1..4).for_each(|rows| assert_eq!(multiply(rows), all[..rows]));
    }
}

/// One sequence, on scattered pages of a pool that otherwise holds NaN.
struct Sequence {
    layout: CacheLayout,
    sharing: usize,
    /// Each has a row for each head of each token.
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
    caches: Vec<Cache>,
}

impl Sequence {
    const TOKENS: usize = 601;
    const PAGE_TABLE: [u32; 11] = [99, 3, 0, 4, 10, 8, 1, 7, 2, 9, 6];
    const SCALE: f32 = 0.4;

    fn new(instructions: InstructionSet, layout: CacheLayout, sharing: usize) -> Self {
        let CacheLayout { dtype, heads, head_size } = layout;
        let [queries, keys, values] = [("q", sharing), ("k", 1), ("v", 1)]
            .map(|(name, each)| random(name, dtype, Self::TOKENS * heads * each, head_size));
        let roles = [(layout, Role::Keys), (layout, Role::Values)];
        let caches = Cache::pool(instructions, &roles, Self::PAGE_TABLE.len(), true).unwrap();
        for (cache, rows) in caches.iter().zip([&keys, &values]) {
            for (index, row) in rows.iter().enumerate() {
                let (page, head) =
                    (Self::PAGE_TABLE[1 + index / heads / PAGE_TOKENS] as usize, index % heads);
                let token = index / heads % PAGE_TOKENS;
                // SAFETY: there is no other thread.
                unsafe { cache.store(page, head, token, row) };

                let (mut words, mut read) = (vec![0u32; head_size], vec![f32::NAN; head_size]);
                let bytes = &mut cast_slice_mut(&mut words)[..head_size * dtype.bytes()];
                cache.read(((page * heads + head) * PAGE_TOKENS + token) * bytes.len(), bytes);
                convert::widen(dtype, bytes, &mut read);
                assert_eq!(&read, row);
            }
        }
        Self { layout, sharing, queries, keys, values, caches }
    }

    /// Attends with a span for each of these ranges of positions.
    fn attend(&self, ranges: &[Range<usize>], window: usize, threads: &mut Threads) -> Vec<f32> {
        const FIRST_ROW: usize = 5;
        let query_heads = self.layout.heads * self.sharing;
        let stride = query_heads * self.layout.head_size;
        let (mut spans, mut queries) = (Vec::new(), Vec::new());
        for positions in ranges {
            let row = FIRST_ROW + queries.len() / stride;
            spans.push(Span { rows: row..row + positions.len(), position: positions.start, first_page: 1 });
            queries.extend(self.queries[positions.start * query_heads..positions.end * query_heads].concat());
        }
        let attention = Attention {
            queries: Strided { floats: &queries, stride },
            first_row: FIRST_ROW,
            query_heads,
            keys: &self.caches[0],
            values: &self.caches[1],
            page_table: &Self::PAGE_TABLE,
            scale: Self::SCALE,
            window,
        };
        let mut out = poisoned(queries.len() * size_of::<f32>());
        attention.run(&spans, &mut out, threads);
        out.get(0..queries.len()).to_vec()
    }

    fn expected(&self, position: usize, window: usize) -> impl Iterator<Item = f32> {
        let (heads, query_heads) = (self.layout.heads, self.layout.heads * self.sharing);
        (0..query_heads).flat_map(move |head| {
            let query = &self.queries[position * query_heads + head];
            let seen = ((position + 1).saturating_sub(window)..=position)
                .map(|token| token * heads + head / self.sharing);
            let weight = |row: usize| (dot(query, &self.keys[row]) * f64::from(Self::SCALE)).exp();
            let terms: Vec<_> = seen.map(|row| (weight(row), &self.values[row])).collect();
            let total: f64 = terms.iter().map(|(weight, _)| weight).sum();
            (0..self.layout.head_size).map(move |col| {
                (terms.iter().map(|(weight, value)| weight * f64::from(value[col])).sum::<f64>() / total)
                    as f32
            })
        })
    }
}

#[test]
fn attention_reads_scattered_pages_and_nothing_else() {
    let ranges = [0..3, 58..71, 127..128, 250..262, 350..361, Sequence::TOKENS - 2..Sequence::TOKENS];
    let mut threads = Threads::new(3, true).unwrap();
    for (instructions, dtype) in variants() {
        for (heads, sharing, head_size) in [(1, 1, 1), (2, 3, 10), (3, 1, 64), (1, 7, 80), (1, 2, 136)] {
            let sequence = Sequence::new(instructions, CacheLayout { dtype, heads, head_size }, sharing);
            for window in [usize::MAX, 100, 1] {
                let expected =
                    ranges.iter().cloned().flatten().flat_map(|at| sequence.expected(at, window)).collect();
                let error =
                    relative_error(&vec![sequence.attend(&ranges, window, &mut threads)], &vec![expected]);
                assert!(error < 2e-6, "{error} for {:?} with {instructions:?}", sequence.layout);
            }
        }
    }
}

#[test]
fn neither_spans_nor_threads_change_a_bit_of_attention() {
    let [mut one, mut several] = [1, 4].map(|count| Threads::new(count, true).unwrap());
    for (instructions, dtype) in variants() {
        let sequence = Sequence::new(instructions, CacheLayout { dtype, heads: 2, head_size: 24 }, 2);
        for window in [usize::MAX, 250, 60] {
            let positions = 500..524;
            let together = sequence.attend(std::slice::from_ref(&positions), window, &mut one);
            let alone =
                |at: usize| sequence.attend(std::slice::from_ref(&(at..at + 1)), window, &mut several);
            assert_eq!(positions.flat_map(alone).collect::<Vec<_>>(), together);
        }
    }
}
