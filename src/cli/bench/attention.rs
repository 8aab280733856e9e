use std::io;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ingot::codegen::HEAD_SIZES;
use ingot::ir::Bucket;
use ingot::runtime::cuda::Gpu;
use serde::Deserialize;

use super::chain::Chain;
use super::{Table, parse_sizes, percent};

const DEFAULT_SHAPES: [&str; 15] = [
    "1x256x256",
    "1x1024x1024",
    "1x4096x4096",
    "1x16384x16384",
    "8x1024x1024",
    "64x128x128",
    "4x8192x8192",
    "1x65536x65536",
    "1x1x256",
    "1x1x8192",
    "1x1x65536",
    "8x1x1024",
    "32x1x1024",
    "32x1x4096",
    "256x1x1024",
];

#[derive(clap::Args)]
pub struct Args {
    /// Batch by queries by keys. A sequence has one query, or as many as it has keys
    #[arg(value_name = "BxQxK", value_parser = parse_sizes::<3>, default_values = DEFAULT_SHAPES)]
    sizes: Vec<[usize; 3]>,
    /// Query heads by cached heads by head size
    #[arg(long, value_name = "QxKVxD", value_parser = parse_sizes::<3>, default_value = "32x8x128")]
    heads: [usize; 3],
    /// Replay an aiconfigurator attention table, and write it again with Ingot's latencies
    #[arg(long, value_name = "FILE.csv", conflicts_with_all = ["sizes", "heads"])]
    shapes: Option<PathBuf>,
}

struct Shape {
    sizes: [usize; 3],
    heads: [usize; 3],
    window: Option<NonZero<u32>>,
}

/// The columns of an aiconfigurator table that say what to run.
#[derive(Deserialize)]
struct Row {
    op_name: String,
    batch_size: usize,
    isl: usize,
    step: usize,
    num_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    attn_dtype: String,
    kv_cache_dtype: String,
    #[serde(default)]
    window_size: u32,
}

impl Shape {
    fn chain(&self, gpu: &Gpu) -> Result<Chain> {
        let Self { sizes: [batch, queries, keys], heads: [heads, kv_heads, head], window } = *self;
        ensure!(
            queries == 1 || queries == keys,
            "a sequence must have one query, or as many as its {keys} keys"
        );
        let bucket = if queries == 1 { Bucket::decode(batch) } else { Bucket::mixed(batch * queries, batch) };
        let (width, kv_width) = (heads * head, kv_heads * head);
        Chain::new(gpu, bucket, keys, [width, (4 * batch * keys).saturating_mul(kv_width)], |_, _, q| {
            let (k, v) = (q.slice(0, kv_width), q.slice(width.saturating_sub(kv_width), kv_width));
            q.attend_within(window, k, v, head, (head as f32).powf(-0.5))
        })
    }
}

pub fn run(args: &Args, table: Table) -> Result<()> {
    if let Some(path) = &args.shapes {
        return replay(path).with_context(|| format!("cannot replay {}", path.display()));
    }
    let gpu = Gpu::open()?;
    let chain = |&sizes: &[usize; 3]| Shape { sizes, heads: args.heads, window: None }.chain(&gpu);
    let chains: Vec<Chain> = args.sizes.iter().map(chain).collect::<Result<_>>()?;
    table.row(&[&"batch", &"queries", &"keys", &"us", &"percent", &"with_write"])?;
    for ([batch, queries, keys], timing) in args.sizes.iter().zip(Chain::time_all(&gpu, &chains)?) {
        let (timing, us) = (timing?, |ns: f64| format!("{:.1}", ns / 1e3));
        table.row(&[
            batch,
            queries,
            keys,
            &us(timing.anchor_ns),
            &percent(timing.limit_ns, timing.anchor_ns),
            &us(timing.ns),
        ])?;
    }
    Ok(())
}

fn replay(path: &Path) -> Result<()> {
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(path)?;
    let (columns, mut runnable, mut skipped) = (reader.headers()?.clone(), Vec::new(), 0);
    for record in reader.records() {
        let record = record?;
        let row: Row = record.deserialize(Some(&columns))?;
        if row.attn_dtype != "bfloat16"
            || row.kv_cache_dtype != "bfloat16"
            || !HEAD_SIZES.contains(&row.head_dim)
        {
            skipped += 1;
            continue;
        }
        let (queries, keys) = if row.op_name == "generation_attention" {
            (1, row.step.saturating_add(1))
        } else {
            (row.isl, row.isl)
        };
        let checked =
            |[a, b, c]: [usize; 3]| parse_sizes(&format!("{a}x{b}x{c}")).map_err(anyhow::Error::msg);
        let (sizes, heads) =
            ([row.batch_size, queries, keys], [row.num_heads, row.num_key_value_heads, row.head_dim]);
        runnable.push((
            Shape { sizes: checked(sizes)?, heads: checked(heads)?, window: NonZero::new(row.window_size) },
            record,
        ));
    }
    tracing::info!("{} rows to run; {skipped} have a type or a head size that Ingot lacks", runnable.len());

    let gpu = Gpu::open()?;
    let chains: Vec<Chain> = runnable.iter().map(|(shape, _)| shape.chain(&gpu)).collect::<Result<_>>()?;
    let (mut writer, device) = (csv::Writer::from_writer(io::stdout()), gpu.name()?);
    writer.write_record(&columns)?;
    for ((_, record), timing) in runnable.iter().zip(Chain::time_all(&gpu, &chains)?) {
        let Ok(timing) = timing.inspect_err(|error| tracing::warn!("skipped {record:?}: {error:#}")) else {
            continue;
        };
        let latency = format!("{:.6}", timing.ns / 1e6);
        writer.write_record(columns.iter().zip(record).map(|(column, theirs)| match column {
            "framework" | "kernel_source" => "ingot",
            "version" => env!("CARGO_PKG_VERSION"),
            "device" => &device,
            "latency" => &latency,
            _ => theirs,
        }))?;
    }
    Ok(writer.flush()?)
}
