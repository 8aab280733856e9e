use std::fs;

use ingot_ir::DType;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::tests::{assert_refused, read, stack};
use super::*;

type Tensor<'a> = (&'a str, Dtype, &'a [usize], Vec<u8>);

fn open(tensors: &[Tensor]) -> Weights {
    let folder = tempfile::tempdir().unwrap();
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (*name, TensorView::new(*dtype, shape.to_vec(), bytes).unwrap()));
    fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    Weights::open(&folder).unwrap()
}

fn bytes(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.bytes()];
    encode(dtype, values, &mut bytes);
    bytes
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn viewed(weights: &Weights, name: &str, view: View, [rows, cols]: [usize; 2]) -> Vec<f32> {
    read(weights, &stack(DType::F32, cols, &[(&view.of(name), rows)]), 0..rows)
}

#[test]
fn scales_have_any_shape_and_float_type() {
    for (stored, dtype) in [(Dtype::F32, DType::F32), (Dtype::BF16, DType::BF16), (Dtype::F16, DType::F16)] {
        for (shape, expected) in
            [(&[][..], [2., 2.]), (&[1], [2., 2.]), (&[2], [2., 3.]), (&[2, 1], [2., 3.])]
        {
            let weights =
                open(&[("scale", stored, shape, bytes(dtype, &expected[..shape.iter().product()]))]);
            assert_eq!(viewed(&weights, "scale", View::Flat, [1, 2]), expected, "{shape:?}");
            assert_eq!(viewed(&weights, "scale", View::Flat, [2, 1]), expected, "{shape:?}");
        }
    }
    let blocks = open(&[("scale", Dtype::F32, &[2, 1], bytes(DType::F32, &[2., 3.]))]);
    assert_eq!(viewed(&blocks, "scale", View::Repeated(2), [3, 1]), [2., 2., 3.]);
    assert_refused(blocks.check(&[stack(DType::F32, 3, &[(&View::Flat.of("scale"), 1)])]), "shape [2, 1]");
}

#[test]
fn a_cache_scale_has_any_of_its_names_or_is_one() {
    for (name, expected) in
        [("k_scale", 2.), ("k_proj.k_scale", 2.), ("attn.k_scale", 2.), ("kv_scale", 2.), ("v_scale", 1.)]
    {
        let weights =
            open(&[(&format!("model.self_attn.{name}"), Dtype::F32, &[], bytes(DType::F32, &[2.]))]);
        assert_eq!(
            viewed(&weights, "model.self_attn.k_scale", View::CacheScale, [1, 1]),
            [expected],
            "{name}"
        );
        weights.check(&[]).unwrap();
    }
}

#[test]
fn each_packing_has_its_own_order() {
    let weights = open(&[("word", Dtype::I32, &[1, 1], words(&[0xf654_3210]))]);
    let plain = [0., 1., 2., 3., 4., 5., 6., 15.];
    for (packing, shape, expected) in [
        (Packing::AlongRows, [1, 8], plain),
        (Packing::GptqCodes, [1, 8], plain),
        (Packing::AcrossRows, [8, 1], plain),
        (Packing::GptqZeros, [8, 1], plain),
        (Packing::GptqZerosLessOne, [8, 1], [1., 2., 3., 4., 5., 6., 7., 0.]),
        (Packing::Awq, [8, 1], [0., 4., 1., 5., 2., 6., 3., 15.]),
    ] {
        assert_eq!(viewed(&weights, "word", View::Packed(packing), shape), expected, "{packing}");
    }
    assert_eq!(
        read(&weights, &stack(DType::U4, 8, &[(&View::Packed(Packing::AlongRows).of("word"), 1)]), 0..1),
        plain
    );
}

#[test]
fn scattered_groups_are_brought_together() {
    let check = |q: [u32; 8], k: [u32; 8]| {
        let codes = |name| (name, Dtype::I32, &[1, 1][..], words(&[0x7654_3210]));
        let weights = open(&[
            codes("a.q.qweight"),
            codes("a.k.qweight"),
            ("a.q.g_idx", Dtype::I32, &[8], words(&q)),
            ("a.k.g_idx", Dtype::I32, &[8], words(&k)),
        ]);
        let names = ["a.q.qweight", "a.k.qweight"].map(|name| View::Sorted(Packing::GptqCodes).of(name));
        let recipes = [
            stack(DType::U4, 8, &[(&names[0], 1), (&names[1], 1)]),
            stack(DType::F32, 8, &[(&View::GroupOrder.of("a.q.g_idx"), 1)]),
        ];
        weights.check(&recipes).map(|()| recipes.map(|recipe| read(&weights, &recipe, 0..1)))
    };
    let groups = [1, 0, 0, 1, 1, 0, 1, 0];
    assert_eq!(check(groups, groups).unwrap(), [[1., 2., 5., 7., 0., 3., 4., 6.]; 2]);
    assert_refused(check(groups, [0, 0, 0, 0, 1, 1, 1, 1]), "`a.k.g_idx` differs");
    assert_refused(check([0, 0, 0, 1, 1, 1, 1, 1], groups), "`a.q.g_idx` differ in size");
}

#[test]
fn groups_must_be_as_many_as_the_scales() {
    let check = |groups: [u32; 4]| {
        let scales = ("a.scales", Dtype::BF16, &[2, 1][..], bytes(DType::BF16, &[1., 2.]));
        open(&[scales, ("a.g_idx", Dtype::I32, &[4], words(&groups))]).check(&[stack(
            DType::F32,
            2,
            &[(&View::Transposed.of("a.scales"), 1)],
        )])
    };
    check([0, 0, 1, 1]).unwrap();
    assert_refused(check([0; 4]), "`a.g_idx` has groups of 4");
    assert_refused(check([0, 1, 1, 1]), "`a.g_idx` differ in size");
}

#[test]
fn a_row_of_zeros_quantises_to_zeros() {
    let weights = open(&[("w", Dtype::BF16, &[2, 2], bytes(DType::BF16, &[0., 0., -896., 7.]))]);
    assert_eq!(
        read(&weights, &stack(DType::E4M3, 2, &[(&View::Fp8Codes.of("w"), 2)]), 0..2),
        [0., 0., -448., 3.5]
    );
    assert_eq!(viewed(&weights, "w", View::Fp8Scales, [1, 2]), [ingot_ir::e4m3::LEAST_SCALE, 2.]);
}

#[test]
fn tensors_that_contradict_the_config_are_named() {
    let check = |name, stored: &[u32]| open(&[(name, Dtype::I32, &[stored.len()], words(stored))]).check(&[]);
    // Whatever the label says, a symmetric checkpoint's zero is the middle code.
    for (name, stored) in [
        ("a.qzeros", [0x7777_7777; 2]),
        ("a.qzeros", [0x8888_8888; 2]),
        ("a.g_idx", [0, 1]),
        ("a.bias", [0, 0]),
    ] {
        check(name, &stored).unwrap();
    }
    assert_refused(check("a.qzeros", &[0x7777_7767]), "symmetric, but `a.qzeros`");
    assert_refused(check("a.g_idx", &[1, 0]), "`a.g_idx` scatters");
    assert_refused(check("a.bias", &[1]), "no use for the checkpoint's tensor `a.bias`");
    let wide = open(&[("w", Dtype::BF16, &[2], bytes(DType::BF16, &[1., 2.]))]);
    assert_refused(
        wide.check(&[stack(DType::E4M3, 2, &[("w", 1)])]),
        "stored as BF16, but by the config it must be F8_E4M3",
    );
}
