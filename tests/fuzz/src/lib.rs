//! What the fuzzer does with each parser's input. An error is a refusal, which is fine. A panic is a fault.

mod words;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use ingot::ir::plan::{Part, Recipe, Source};
use ingot::ir::{Bucket, DType, Module, Rows, Type};
use ingot::models::{CONFIG_FILE, Config, Weights};
use ingot::passes::{Optimised, Pass};
use ingot::runtime::artifact::{Artifact, Header};
use ingot::server::{OutputFormat, ToolCallSplitter, ToolFormat};
use ingot::traffic::Traffic;
use ingot::tune::Tuning;
use ingot::{Compilation, CompileOptions, Device, Llm, ModelOptions, SamplingParams, ServiceOptions};
use strum::VariantArray;
use tempfile::TempDir;

pub use words::swap_words;

pub type Check = fn(&[u8]) -> Result<()>;

pub const CHECKS: [(&str, Check); 9] = [
    ("artifact", artifact),
    ("config", config),
    ("grammar", grammar),
    ("header", header),
    ("ir", ir),
    ("pickle", pickle),
    ("tool-calls", tool_calls),
    ("traffic", traffic),
    ("tuning", tuning),
];

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/tiny-llama");

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

fn saved(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    fs::write(&path, bytes).unwrap();
    path
}

/// The checksum is made to fit, or nothing would get past it.
fn artifact(input: &[u8]) -> Result<()> {
    let path = saved("model.ingot", &[input, blake3::hash(input).as_bytes()].concat());
    Artifact::read(&path, &Header::read(&path)?.build).map(drop)
}

/// A rebuild takes an old artifact's settings, and no checksum guards those.
fn header(input: &[u8]) -> Result<()> {
    let old = saved("old.ingot", input);
    let options =
        CompileOptions { weights: Some(MODEL.into()), ..CompileOptions::new(old.to_string_lossy()) };
    Compilation::new(&options, Some("cpu".parse()?))?.run().map(drop)
}

fn config(input: &[u8]) -> Result<()> {
    saved(CONFIG_FILE, input);
    let config = Config::read(FOLDER.path())?;
    Config { num_hidden_layers: config.num_hidden_layers.min(4), ..config }.trace(DType::BF16).map(drop)
}

fn grammar(input: &[u8]) -> Result<()> {
    static LLM: LazyLock<Llm> = LazyLock::new(|| {
        let small = ModelOptions { kv_cache_memory_bytes: Some(1 << 20), ..ModelOptions::new(MODEL) };
        Llm::with_options(&ModelOptions { device: Device::Cpu, ..small }, ServiceOptions::default()).unwrap()
    });
    let format = Some(OutputFormat::Grammar(str::from_utf8(input)?.into()));
    LLM.generate(["a"], &SamplingParams { format, max_tokens: Some(2), ..Default::default() }).map(drop)
}

/// What parses must read back as it prints, and must not make a pass panic.
fn ir(input: &[u8]) -> Result<()> {
    let module: Module = str::from_utf8(input)?.parse()?;
    let printed = module.to_string();
    assert_eq!(printed.parse::<Module>().unwrap().to_string(), printed);
    for (bucket, ranks) in [(Bucket::decode(1), 1), (Bucket::mixed(512, 8), 2)] {
        let start = Optimised::new(module.clone()).with_ranks(ranks);
        start.run(Pass::VARIANTS, &"sm_90".parse()?, module.bucket.or(Some(bucket)))?;
    }
    Ok(())
}

/// The seeds hold one tensor of this name and shape.
fn pickle(input: &[u8]) -> Result<()> {
    saved("pytorch_model.bin", input);
    let weights = Weights::open(FOLDER.path())?;
    let source = Source::Stack(vec![Part { name: "w".into(), rows: 2, shard: None }]);
    let recipe = Recipe { ty: Type::new(DType::F32, Rows::Fixed(2), 3), source };
    weights.read(&recipe, 0..2, &mut vec![0; recipe.bytes()])?;
    weights.check(&[recipe])
}

/// Streaming must change nothing, and a reply without calls must come out whole.
fn tool_calls(input: &[u8]) -> Result<()> {
    let reply = str::from_utf8(input)?;
    for format in [ToolFormat::Hermes, ToolFormat::Llama3Json] {
        let split = |pieces: Vec<&str>| {
            let (mut splitter, mut content, mut calls) =
                (ToolCallSplitter::new(format), String::new(), vec![]);
            for (piece, is_last) in pieces.into_iter().map(|piece| (piece, false)).chain([("", true)]) {
                let (more, parts) = splitter.push(piece, is_last);
                content += &more;
                for part in parts {
                    calls.extend(part.name.map(|name| (name, String::new())));
                    calls[part.index].1 += &part.arguments;
                }
            }
            (content, calls)
        };
        let (content, calls) = split(vec![reply]);
        assert!(!calls.is_empty() || content == reply);
        assert_eq!(split(reply.split_inclusive(|_| true).collect()), (content, calls));
    }
    Ok(())
}

fn traffic(input: &[u8]) -> Result<()> {
    Traffic::read(&saved("traffic", input)).map(drop)
}

fn tuning(input: &[u8]) -> Result<()> {
    let path = saved("tuning.json", input);
    let tuning = Tuning::read(&path)?;
    tuning.write(&path)?;
    assert_eq!(Tuning::read(&path).unwrap().to_string(), tuning.to_string());
    Ok(())
}
