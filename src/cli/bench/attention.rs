use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ingot::codegen::HEAD_SIZES;
use ingot::ir::{Bucket, DType, Tensor, Tracer, e4m3};
use ingot::runtime::cuda::Gpu;
use itertools::iproduct;
use serde::Deserialize;

use super::chain::{Chain, Timing};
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

const RAGGED_HEADS: [usize; 3] = [64, 8, 128];
const RAGGED_BATCHES: [usize; 10] = [1, 4, 8, 16, 32, 64, 128, 256, 1024, 2048];
const RAGGED_LENGTHS: [usize; 8] = [1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072];
/// A chain of a larger step would not fit in 80 GB.
const MOST_RAGGED_TOKENS: usize = 1 << 19;

#[derive(clap::Args)]
pub struct Args {
    /// Batch by queries by keys. The keys before the queries are already cached
    #[arg(value_name = "BxQxK", value_parser = parse_sizes::<3>, default_values = DEFAULT_SHAPES)]
    sizes: Vec<[usize; 3]>,
    /// Query heads by cached heads by head size
    #[arg(long, value_name = "QxKVxD", value_parser = parse_sizes::<3>, default_value = "32x8x128")]
    heads: [usize; 3],
    /// Replay an aiconfigurator attention table, and write it again with Ingot's latencies
    #[arg(long, value_name = "FILE.csv", conflicts_with_all = ["sizes", "heads"])]
    shapes: Option<PathBuf>,
    /// Sweep batches of prompts with random lengths, after cached prefixes of random lengths
    #[arg(long, conflicts_with_all = ["sizes", "heads", "shapes"])]
    ragged: bool,
    /// Sweep only these limits on a sequence's new tokens, and on its cached ones
    #[arg(long, value_name = "N,…", requires = "ragged", value_delimiter = ',', value_parser = parse_sizes::<1>)]
    longest: Vec<[usize; 1]>,
    /// Sweep only these numbers of sequences
    #[arg(long, value_name = "N,…", requires = "ragged", value_delimiter = ',', value_parser = parse_sizes::<1>)]
    batches: Vec<[usize; 1]>,
    /// Leave out of the sweep any batch with more new tokens than this
    #[arg(long, value_name = "N", requires = "ragged", default_value_t = MOST_RAGGED_TOKENS)]
    max_tokens: usize,
    /// Keep the cache in FP8
    #[arg(long, conflicts_with = "shapes")]
    fp8_cache: bool,
    /// Store the result in this type. A loop kernel reads it back, so all three have the same neighbours
    #[arg(long, value_name = "TYPE", conflicts_with = "shapes")]
    output: Option<Output>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Bf16,
    Fp8,
    Nvfp4,
}

impl Output {
    /// Takes attention's result through this type. Scaling each row by its peak then needs a loop kernel, to
    /// which the passes leave the dequantising too.
    fn read_back<'t>(self, model: &'t Tracer, attended: Tensor<'t>) -> Tensor<'t> {
        let scale = || model.weight_in(DType::F32, "output_scale", 1, 1);
        let x = match self {
            Self::Bf16 => attended,
            Self::Fp8 => attended.through_fp8(scale()),
            Self::Nvfp4 => attended.through_nvfp4(scale()),
        };
        (x / (x.fp8_scale() * e4m3::MAX)).cast(attended.ty().dtype)
    }
}

struct Shape {
    /// The positions that each sequence brings.
    sequences: Vec<Range<usize>>,
    heads: [usize; 3],
    window: Option<NonZero<u32>>,
    dtype: DType,
    fp8_cache: bool,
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
    fn uniform([batch, queries, keys]: [usize; 3], heads: [usize; 3], fp8_cache: bool) -> Result<Self> {
        ensure!(queries <= keys, "a sequence cannot have more queries than its {keys} keys");
        Ok(Self {
            sequences: vec![keys - queries..keys; batch],
            heads,
            window: None,
            dtype: DType::BF16,
            fp8_cache,
        })
    }

    /// Each sequence has up to `longest` tokens after up to as many cached ones, and the last has just that.
    fn ragged(batch: usize, longest: usize, fp8_cache: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let random = (1..batch).map(|_| (rng.usize(..=longest), rng.usize(1..=longest)));
        let sequences =
            random.chain([(longest, longest)]).map(|(cached, new)| cached..cached + new).collect();
        Self { sequences, heads: RAGGED_HEADS, window: None, dtype: DType::BF16, fp8_cache }
    }

    fn tokens(&self) -> usize {
        self.sequences.iter().map(Range::len).sum()
    }

    fn chain(&self, gpu: &Gpu, output: Option<Output>) -> Result<Chain> {
        let Self { heads: [heads, kv_heads, head], window, dtype, .. } = *self;
        let (batch, tokens) = (self.sequences.len(), self.tokens());
        let bucket = if tokens == batch { Bucket::decode(batch) } else { Bucket::mixed(tokens, batch) };
        let (width, kv_width) = (heads * head, kv_heads * head);
        let cached = if self.fp8_cache { DType::E4M3 } else { dtype };
        let keys: usize = self.sequences.iter().map(|positions| positions.end).sum();
        let bytes = (2 * keys * cached.bytes()).saturating_mul(kv_width);
        Chain::new(gpu, dtype, bucket, self.sequences.clone(), [width, bytes], |model, _, q| {
            let [k, v] =
                [0, width.saturating_sub(kv_width)].map(|start| q.slice(start, kv_width).cast(cached));
            let attended = q.attend_within(window, k, v, head, (head as f32).powf(-0.5));
            output.map_or(attended, |output| output.read_back(model, attended))
        })
    }
}

pub fn run(args: &Args, table: Table) -> Result<()> {
    if let Some(path) = &args.shapes {
        return replay(path).with_context(|| format!("cannot replay {}", path.display()));
    }
    let gpu = Gpu::open()?;
    if args.ragged {
        return sweep_ragged(&gpu, args, table);
    }
    let chain =
        |&sizes: &[usize; 3]| Shape::uniform(sizes, args.heads, args.fp8_cache)?.chain(&gpu, args.output);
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

fn sweep_ragged(gpu: &Gpu, args: &Args, table: Table) -> Result<()> {
    let or =
        |given: &[[usize; 1]], all: &[usize]| if given.is_empty() { all.to_vec() } else { given.concat() };
    let shapes = iproduct!(or(&args.longest, &RAGGED_LENGTHS), or(&args.batches, &RAGGED_BATCHES))
        .map(|(longest, batch)| (longest, Shape::ragged(batch, longest, args.fp8_cache)));
    let shapes: Vec<_> = shapes.filter(|(_, shape)| shape.tokens() <= args.max_tokens).collect();
    ensure!(!shapes.is_empty(), "every batch of the sweep has more than {} tokens", args.max_tokens);
    let chains: Vec<Chain> =
        shapes.iter().map(|(_, shape)| shape.chain(gpu, args.output)).collect::<Result<_>>()?;
    table.row(&[&"batch", &"longest", &"tokens", &"ms", &"tflops"])?;
    for ((longest, shape), timing) in shapes.iter().zip(Chain::time_all(gpu, &chains)?) {
        let batch = shape.sequences.len();
        match timing {
            Ok(Timing { anchor_ns: ns, flops, .. }) => {
                let (ms, rate) = (format!("{:.3}", ns / 1e6), format!("{:.0}", flops as f64 / ns / 1e3));
                table.row(&[&batch, longest, &shape.tokens(), &ms, &rate])?;
            }
            Err(error) => tracing::warn!("skipped {batch} sequences of up to {longest} tokens: {error:#}"),
        }
    }
    Ok(())
}

fn replay(path: &Path) -> Result<()> {
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(path)?;
    let (columns, mut runnable, mut skipped) = (reader.headers()?.clone(), Vec::new(), 0);
    for record in reader.records() {
        let record = record?;
        let row: Row = record.deserialize(Some(&columns))?;
        let fp8_cache = row.kv_cache_dtype == "fp8";
        let is_supported =
            (fp8_cache || row.kv_cache_dtype == row.attn_dtype) && HEAD_SIZES.contains(&row.head_dim);
        let dtype = match row.attn_dtype.as_str() {
            "bfloat16" if is_supported => DType::BF16,
            "float16" if is_supported => DType::F16,
            _ => {
                skipped += 1;
                continue;
            }
        };
        let (queries, keys) = if row.op_name == "generation_attention" {
            (1, row.step.saturating_add(1))
        } else {
            (row.isl, row.isl)
        };
        let checked =
            |[a, b, c]: [usize; 3]| parse_sizes(&format!("{a}x{b}x{c}")).map_err(anyhow::Error::msg);
        let (sizes, heads) =
            ([row.batch_size, queries, keys], [row.num_heads, row.num_key_value_heads, row.head_dim]);
        let shape = Shape::uniform(checked(sizes)?, checked(heads)?, fp8_cache)?;
        runnable.push((Shape { window: NonZero::new(row.window_size), dtype, ..shape }, record));
    }
    tracing::info!("{} rows to run; {skipped} have a type or a head size that Ingot lacks", runnable.len());

    let gpu = Gpu::open()?;
    let chains: Vec<Chain> =
        runnable.iter().map(|(shape, _)| shape.chain(&gpu, None)).collect::<Result<_>>()?;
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
        // A long table may be interrupted.
        writer.flush()?;
    }
    Ok(writer.flush()?)
}
