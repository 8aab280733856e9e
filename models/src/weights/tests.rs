use std::fs;
use std::os::unix::fs::symlink;

use ingot_ir::DType;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::elements::decode;
use super::*;

const COLS: usize = 2;
const FILE: &str = "model.safetensors";
const EMBEDDINGS: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Writes bf16 matrices that are `COLS` wide.
fn write(path: &Path, tensors: &[(&str, &[f32])]) {
    let encoded = |&(_, values): &(&str, &[f32])| {
        let mut bytes = vec![0; 2 * values.len()];
        encode(DType::BF16, values, &mut bytes);
        bytes
    };
    let encoded: Vec<_> = tensors.iter().map(encoded).collect();
    let views = tensors.iter().zip(&encoded).map(|(&(name, values), bytes)| {
        (name, TensorView::new(Dtype::BF16, vec![values.len() / COLS, COLS], bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn folder_with(tensors: &[(&str, &[f32])]) -> TempDir {
    let folder = tempdir().unwrap();
    write(&folder.path().join(FILE), tensors);
    folder
}

fn open(tensors: &[(&str, &[f32])]) -> Weights {
    Weights::open(folder_with(tensors)).unwrap()
}

pub fn stack(dtype: DType, cols: usize, parts: &[(&str, usize)]) -> Recipe {
    let ty = Type::new(dtype, Rows::Fixed(parts.iter().map(|part| part.1).sum()), cols);
    let parts = parts.iter().map(|&(name, rows)| Part { name: name.to_owned(), rows, shard: None });
    Recipe { ty, source: Source::Stack(parts.collect()) }
}

fn row(name: &str) -> Recipe {
    stack(DType::BF16, COLS, &[(name, 1)])
}

pub fn read(weights: &Weights, recipe: &Recipe, rows: Range<usize>) -> Vec<f32> {
    let mut bytes = vec![0; rows.len() * recipe.ty.row_bytes()];
    weights.read(recipe, rows, &mut bytes).unwrap();
    decode(recipe.ty.dtype, &bytes)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = format!("{:#}", result.err().expect("it is refused"));
    assert!(message.contains(cause), "{message}");
}

#[test]
fn rows_are_read_across_parts_in_any_type() {
    let weights = open(&[("a", &[1., 2., 3., 4.]), ("b", &[5., 6.]), ("c", &[7., 8., 9., 10.])]);
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let recipe = stack(dtype, COLS, &[("c", 2), ("b", 1), ("a", 2)]);
        assert_eq!(read(&weights, &recipe, 1..4), [9., 10., 5., 6., 1., 2.]);
        assert_refused(weights.read(&recipe, 5..6, &mut vec![0; recipe.ty.row_bytes()]), "rows 5..6");
    }
}

#[test]
fn tables_and_functions_need_no_files() {
    let weights = Weights::from_fn(|name, _| vec![vec![name.len() as f32, 0.5]]);
    assert_eq!(read(&weights, &stack(DType::F16, COLS, &[("a", 1), ("bcd", 1)]), 0..2), [1., 0.5, 3., 0.5]);
    assert_refused(weights.read(&stack(DType::F16, 1, &[("a", 1)]), 0..1, &mut [0; 2]), "`a`");
    let table = Recipe { ty: Type::SCALAR, source: Source::Table(vec![0.1.into()]) };
    assert_eq!(read(&weights, &table, 0..1), [0.1]);
}

#[test]
fn views_transpose_a_tensor_or_skip_its_first_rows() {
    let weights = open(&[("a", &[1., 2., 3., 4., 5., 6.])]);
    let transposed = stack(DType::BF16, 3, &[(&View::Transposed.of("a"), 2)]);
    assert_eq!(read(&weights, &transposed, 0..2), [1., 3., 5., 2., 4., 6.]);
    weights.check(&[transposed]).unwrap();
    let tail = stack(DType::BF16, COLS, &[(&View::FromRow(1).of("a"), 2)]);
    assert_eq!(read(&weights, &tail, 1..2), [5., 6.]);
    assert_refused(weights.check(&[row(&View::FromRow(1).of("a"))]), "the model needs [2, 2]");
}

#[test]
fn dummy_rows_differ_keep_variance_and_ignore_how_reads_are_divided() {
    let (weights, cols) = (Weights::dummy(), 1000);
    let recipe = stack(DType::BF16, cols, &[("a", 100)]);
    let whole = read(&weights, &recipe, 0..100);
    assert_eq!(whole, [read(&weights, &recipe, 0..37), read(&weights, &recipe, 37..100)].concat());
    assert_ne!(whole[..cols], whole[cols..2 * cols]);
    let gain = whole.iter().map(|x| x * x).sum::<f32>() / 100.0;
    assert!((gain - 1.0).abs() < 0.1, "{gain}");
}

#[test]
fn missing_surplus_and_misshapen_tensors_are_named() {
    let weights = open(&[("a", &[1., 2.]), ("b", &[3., 4.])]);
    weights.check(&[row("a"), row("b")]).unwrap();
    assert_refused(weights.check(&[row("a"), row("b"), row("c")]), "no tensor `c`");
    assert_refused(weights.check(&[row("a")]), "no use for the checkpoint's tensor `b`");
    assert_refused(weights.check(&[row("a"), stack(DType::BF16, 1, &[("b", 2)])]), "`b` has shape [1, 2]");
}

#[test]
fn a_quantised_tensor_is_named() {
    let folder = tempdir().unwrap();
    let view = TensorView::new(Dtype::F8_E4M3, vec![COLS], &[0; COLS]).unwrap();
    fs::write(folder.path().join(FILE), safetensors::serialize([("a", view)], None).unwrap()).unwrap();
    assert_refused(Weights::open(&folder).unwrap().check(&[row("a")]), "`a` is stored as F8_E4M3");
}

#[test]
fn wrapping_modules_and_known_extras_make_no_difference() {
    for prefix in ["", "model.", "transformer.", "language_model.model.", "model.language_model."] {
        let name = format!("{prefix}norm.weight");
        let extras = ["layers.0.rotary_emb.inv_freq", "h.0.attn.bias", "model.vision_tower.stem.weight"];
        let weights = open(&[&extras.map(|name| (name, &[0., 0.][..]))[..], &[(&name, &[1., 2.])]].concat());
        weights.check(&[row("model.norm.weight")]).unwrap();
        assert_eq!(read(&weights, &row("model.norm.weight"), 0..1), [1., 2.]);
    }
    assert_refused(Weights::open(folder_with(&[("a", &[1., 2.]), ("model.a", &[1., 2.])])), "`model.a`");
}

#[test]
fn tied_embeddings_may_be_stored_under_either_name_or_both() {
    for names in [&[EMBEDDINGS][..], &[HEAD], &[EMBEDDINGS, HEAD]] {
        let weights = open(&names.iter().map(|&name| (name, &[1., 2.][..])).collect::<Vec<_>>());
        weights.check(&[row(EMBEDDINGS)]).unwrap();
        assert_eq!(read(&weights, &row(EMBEDDINGS), 0..1), [1., 2.]);
        assert!(!weights.has_own_head());
    }
}

#[test]
fn a_head_that_differs_is_never_dropped() {
    let weights = open(&[(EMBEDDINGS, &[1., 2.]), (HEAD, &[1., 3.])]);
    assert!(weights.has_own_head());
    weights.check(&[row(EMBEDDINGS), row(HEAD)]).unwrap();
    assert_refused(weights.check(&[row(EMBEDDINGS)]), "tie_word_embeddings");
}

#[test]
fn an_untied_model_needs_both_tables() {
    let untied = [row(EMBEDDINGS), row(HEAD)];
    assert_refused(open(&[(EMBEDDINGS, &[1., 2.])]).check(&untied), "no tensor `lm_head.weight`");
    assert_refused(open(&[(HEAD, &[1., 2.])]).check(&untied), "no tensor `embed_tokens.weight`");
}

#[test]
fn each_tensor_comes_from_the_file_that_the_index_names() {
    let folder = tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let write_index = |map| fs::write(path(ENTRY_FILES[0]), json!({"weight_map": map}).to_string()).unwrap();
    write(&path("1.safetensors"), &[("a", &[1., 2.]), ("b", &[0., 0.])]);
    write(&path("blob"), &[("a", &[0., 0.]), ("b", &[3., 4.])]);
    symlink("blob", path("2.safetensors")).unwrap();
    fs::write(path("consolidated.safetensors"), "never read").unwrap();
    write_index(json!({"a": "1.safetensors", "b": "2.safetensors"}));

    assert_eq!(Vec::from_iter(weight_files(folder.path()).unwrap()), ["1.safetensors", "2.safetensors"]);
    let recipe = stack(DType::BF16, COLS, &[("a", 1), ("b", 1)]);
    assert_eq!(read(&Weights::open(&folder).unwrap(), &recipe, 0..2), [1., 2., 3., 4.]);

    write_index(json!({"c": "1.safetensors"}));
    assert_refused(Weights::open(&folder), "puts `c` in 1.safetensors");
    write_index(json!({"a": "3.safetensors"}));
    assert_refused(Weights::open(&folder), "3.safetensors");
}

#[test]
fn a_file_that_is_not_whole_is_named() {
    let folder = folder_with(&[("a", &[1., 2.])]);
    let path = folder.path().join(FILE);
    let whole = fs::read(&path).unwrap();
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(Weights::open(&folder), "model.safetensors is truncated");
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(Weights::open(&folder), "model.safetensors is a Git LFS pointer");
    fs::remove_file(&path).unwrap();
    assert_refused(Weights::open(&folder), "has no weights");
}

#[test]
fn a_pickle_that_is_cut_short_or_damaged_is_refused() {
    let folder = tempdir().unwrap();
    let open = |bytes: &[u8]| {
        fs::write(folder.path().join("pytorch_model.bin"), bytes).unwrap();
        Weights::open(&folder)
    };
    for fixture in ["tiny-opt", "tiny-opt-post-norm"] {
        let mut bytes = fs::read(format!("../tests/fixtures/{fixture}/pytorch_model.bin")).unwrap();
        assert!(!open(&bytes).unwrap().has_own_head());
        for length in (0..5000).step_by(97).chain([bytes.len() / 2, bytes.len() - 30]) {
            assert_refused(open(&bytes[..length]), "pytorch_model.bin as PyTorch weights");
        }
        let module = bytes.windows(12).position(|text| text == b"torch._utils").unwrap();
        bytes[module..][..12].copy_from_slice(b"some_library");
        assert_refused(open(&bytes), "calls `some_library._rebuild_tensor_v2`, and Ingot runs no code");
    }
}

#[test]
fn pytorch_shards_give_each_tensor_that_their_index_names() {
    let (folder, mut map, mut expected) = (tempdir().unwrap(), json!({}), Vec::new());
    let names = [0, 1].map(|layer| format!("model.decoder.layers.{layer}.fc1.bias"));
    for (fixture, name) in ["tiny-opt", "tiny-opt-post-norm"].into_iter().zip(&names) {
        let (source, shard) = (format!("../tests/fixtures/{fixture}"), format!("{fixture}.bin"));
        fs::copy(format!("{source}/pytorch_model.bin"), folder.path().join(&shard)).unwrap();
        expected.extend(read(&Weights::open(source).unwrap(), &stack(DType::F16, 64, &[(name, 1)]), 0..1));
        map[name] = shard.into();
    }
    fs::write(folder.path().join("pytorch_model.bin.index.json"), json!({"weight_map": map}).to_string())
        .unwrap();
    let (weights, both) =
        (Weights::open(&folder).unwrap(), stack(DType::F16, 64, &[(&names[0], 1), (&names[1], 1)]));
    assert_eq!(read(&weights, &both, 0..2), expected);
    weights.check(&[both]).unwrap();
}
