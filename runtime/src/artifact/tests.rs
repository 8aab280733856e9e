use std::path::PathBuf;
use std::thread;

use ingot_ir::DType;
use serde_json::json;
use tempfile::tempdir;

use super::*;

const BUILD: &str = "1.0+abc";

fn artifact(graph: &str, launch_ns: f32) -> Artifact {
    let settings = Settings {
        target: "cpu".to_owned(),
        dtype: DType::BF16,
        max_num_batched_tokens: 8,
        max_num_seqs: 2,
        cudagraph_capture_sizes: vec![],
        mixed_sizes: vec![],
        without: [].into(),
        tuned: [].into(),
        fp8_on_load: false,
        fp8_cache: false,
        numerics: Default::default(),
        tensor_parallel_size: 1,
    };
    let inputs = Inputs::of(&json!({"graph": graph, "target": {"launch_ns": launch_ns}})).unwrap();
    let header =
        Header { format: FORMAT, build: BUILD.to_owned(), model: None, settings, inputs, nvrtc: None };
    // Ten is a newline in the binary part.
    Artifact { header, plan: Plan { vocabulary: 10, ..Plan::default() }, code: None }
}

fn uncapped(folder: PathBuf) -> Cache {
    Cache { folder, max_bytes: u64::MAX }
}

#[test]
fn every_truncation_and_every_flipped_bit_is_noticed() {
    let (folder, artifact) = (tempdir().unwrap(), artifact("a", 0.1));
    let path = folder.path().join("model.ingot");
    artifact.write(&path).unwrap();
    assert_eq!(Artifact::read(&path, BUILD).unwrap(), artifact);

    let whole = fs::read(&path).unwrap();
    for index in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[index] ^= 1 << (index % 8);
        for damaged in [&whole[..index], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert!(Artifact::read(&path, BUILD).unwrap_err().to_string().contains("model.ingot"));
        }
    }
}

#[test]
fn the_header_of_any_release_is_readable_and_its_body_is_refused() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("old.ingot");
    let header = r#"{"format":0,"build":"0.0.1","model":{"name":"a/b"},"later":1,"inputs":{},"settings":{"target":"sm_90","dtype":"f16","max_num_batched_tokens":64,"max_num_seqs":4,"cudagraph_capture_sizes":[1]}}"#;
    fs::write(&path, format!("ingot artifact\n{header}\nanything")).unwrap();
    assert_eq!(Header::read(&path).unwrap().model.unwrap().name, "a/b");
    assert!(Artifact::read(&path, BUILD).unwrap_err().to_string().contains("has format 0"));

    artifact("a", 1.0).write(&path).unwrap();
    assert!(Artifact::read(&path, "2.0").unwrap_err().to_string().contains("is from Ingot 1.0+abc"));
}

#[test]
fn a_miss_names_what_differs_from_the_nearest_entry() {
    let folder = tempdir().unwrap();
    let cache = uncapped(folder.path().join("new"));
    let get = |build, graph, launch_ns| cache.get(build, &artifact(graph, launch_ns).header.inputs);
    let changed = |input: &str| Err(Miss::Changed(vec![input.to_owned()]));
    assert_eq!(get(BUILD, "a", 0.1), Err(Miss::Empty));
    cache.put(&artifact("a", 0.1)).unwrap();
    cache.put(&artifact("b", 0.2)).unwrap();

    assert_eq!(get(BUILD, "a", 0.1), Ok(artifact("a", 0.1)));
    assert_eq!(get(BUILD, "a", 0.3), changed("target"));
    assert_eq!(get(BUILD, "c", 0.2), changed("graph"));
    assert_eq!(get("2.0", "a", 0.1), changed("compiler"));
}

#[test]
fn concurrent_writers_leave_one_whole_entry_that_survives_a_move() {
    let (folder, entry) = (tempdir().unwrap(), artifact("a", 1.0));
    let cache = uncapped(folder.path().join("before"));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                cache.put(&entry).unwrap();
                assert_eq!(cache.get(BUILD, &entry.header.inputs).as_ref(), Ok(&entry));
            });
        }
    });
    let moved = folder.path().join("after");
    fs::rename(folder.path().join("before"), &moved).unwrap();
    assert_eq!(fs::read_dir(&moved).unwrap().count(), 1);
    assert_eq!(uncapped(moved).get(BUILD, &entry.header.inputs).as_ref(), Ok(&entry));
}
