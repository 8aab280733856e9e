//! Each kernel against a plain reference, at sizes that leave every loop a remainder.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ingot_cpu_kernels::attention::{Attention, Span, cached_bytes};
use ingot_cpu_kernels::linear::{PackedMatrix, padded_rows};
use ingot_cpu_kernels::{Buffer, Threads, convert, row};
use ingot_ir::interpret::{Matrix, random_matrix, relative_error};
use ingot_ir::plan::{CacheLayout, PAGE_TOKENS};
use ingot_ir::{Binary, DType, Reduce, Rows, Type, Unary};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn random(name: &str, dtype: DType, rows: usize, cols: usize) -> Matrix {
    random_matrix(name, Type::new(dtype, Rows::Tokens, cols), rows)
}

fn poisoned(bytes: usize) -> Buffer {
    let mut buffer = Buffer::new(bytes).unwrap();
    buffer.poison();
    buffer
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
    let mut threads = Threads::new(3, true).unwrap();
    for (dtype, (outputs, cols)) in
        FLOATS.into_iter().flat_map(|d| [(1, 1), (17, 33), (131, 70)].map(|s| (d, s)))
    {
        let (weight, x) = (random("w", dtype, outputs, cols), random("x", dtype, 101, cols));
        let read = |rows: Range<usize>, bytes: &mut [u8]| {
            convert::narrow(dtype, &weight[rows].concat(), bytes);
            Ok(())
        };
        let packed = PackedMatrix::new(dtype, outputs, cols, &read).unwrap();
        for (index, expected) in weight.iter().enumerate() {
            let mut unpacked = vec![f32::NAN; cols];
            packed.read_row(index, &mut unpacked);
            assert_eq!(&unpacked, expected);
        }

        let mut multiply = |x: &[Vec<f32>]| -> Matrix {
            let stride = padded_rows(outputs);
            let mut out = poisoned(x.len() * stride * 4);
            packed.multiply(&x.concat(), &mut out, &mut threads);
            (0..x.len()).map(|row| out.get(row * stride..row * stride + outputs).to_vec()).collect()
        };
        let all = multiply(&x);
        let expected = x.iter().map(|x| weight.iter().map(|w| dot(x, w) as f32).collect()).collect();
        assert!(relative_error(&all, &expected) < 1e-6);
        for rows in (0..14).chain([49, 50]) {
            assert_eq!(multiply(&x[7..7 + rows]), all[7..7 + rows], "{rows} rows of {dtype}");
        }
    }
}

#[test]
fn attention_reads_scattered_pages_and_nothing_else() {
    const TOKENS: usize = 150;
    let (page_table, scale) = ([9, 3, 0, 4], 0.4);
    let mut threads = Threads::new(3, true).unwrap();
    for dtype in FLOATS {
        for (heads, sharing, head_size) in [(1, 1, 1), (2, 3, 10), (3, 1, 64), (1, 7, 80), (1, 2, 136)] {
            let layout = CacheLayout { dtype, heads, head_size };
            let [keys, values] = ["k", "v"].map(|name| random(name, dtype, TOKENS * heads, head_size));
            let [key_pages, value_pages] = [&keys, &values].map(|rows| {
                let mut pages = poisoned(5 * layout.page_bytes());
                for (index, row) in rows.iter().enumerate() {
                    let (page, token) =
                        (page_table[1 + index / heads / PAGE_TOKENS], index / heads % PAGE_TOKENS);
                    let bytes = cached_bytes(layout, page as usize, index % heads, token..token + 1);
                    convert::narrow(dtype, row, pages.get_mut(bytes));
                }
                pages
            });

            let spans = [(5..8, 0), (8..21, 58), (21..22, 127), (22..24, TOKENS - 2)]
                .map(|(rows, position)| Span { rows, position, first_page: 1 });
            let positions: Vec<usize> =
                spans.iter().flat_map(|span| (span.position..).take(span.rows.len())).collect();
            let query_heads = heads * sharing;
            let queries = random("q", dtype, positions.len() * query_heads, head_size);
            let expected = queries.iter().enumerate().flat_map(|(index, query)| {
                let (position, head) = (positions[index / query_heads], index % query_heads / sharing);
                let weight =
                    |token: usize| (dot(query, &keys[token * heads + head]) * f64::from(scale)).exp();
                let weights: Vec<f64> = (0..=position).map(weight).collect();
                let (total, values) = (weights.iter().sum::<f64>(), values[head..].iter().step_by(heads));
                (0..head_size).map(move |col| {
                    let terms =
                        weights.iter().zip(values.clone()).map(|(w, value)| w * f64::from(value[col]));
                    (terms.sum::<f64>() / total) as f32
                })
            });

            let mut out = poisoned(queries.len() * head_size * 4);
            let (keys, values) = (&key_pages, &value_pages);
            let attention = Attention {
                layout,
                keys,
                values,
                page_table: &page_table,
                scale,
                window: usize::MAX,
                query_heads,
            };
            attention.run(&spans, &queries.concat(), &mut out, &mut threads);
            let actual = out.get(0..queries.len() * head_size).to_vec();
            assert!(relative_error(&vec![actual], &vec![expected.collect()]) < 2e-6, "{layout:?}");
        }
    }
}
