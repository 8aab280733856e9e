use anyhow::Result;
use ingot::ir::{Bucket, DType, Tensor, Tracer};
use ingot::runtime::cuda::Gpu;

use super::chain::{Chain, random_rows};
use super::{Table, parse_sizes, percent};

#[derive(clap::Args)]
pub struct Args {
    /// Weight shapes, as output columns by depth
    #[arg(value_name = "NxK", value_parser = parse_sizes::<2>, default_values = ["6144x4096", "4096x4096", "28672x4096", "4096x14336"])]
    shapes: Vec<[usize; 2]>,
    /// Rows of input
    #[arg(long, value_name = "M", value_parser = parse_sizes::<1>, value_delimiter = ',', default_value = "1,32,128,256,1024,8192")]
    rows: Vec<[usize; 1]>,
    /// How the weights are stored
    #[arg(long, value_enum, default_value = "bf16")]
    weights: Storage,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Storage {
    Bf16,
    /// With one scale, and a static one for the inputs
    Fp8,
    /// With a scale for each block of 128 by 128, and for each 128 columns of an input
    Fp8Blocks,
    /// With a scale for each group of 128
    Int4,
}

impl Storage {
    const GROUP: usize = 128;

    fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::Fp8 | Self::Fp8Blocks => DType::E4M3,
            Self::Int4 => DType::U4,
        }
    }

    fn project<'t>(self, model: &'t Tracer, name: &str, x: Tensor<'t>, width: usize) -> Tensor<'t> {
        let (depth, scale) =
            (x.ty().cols, |kind| model.weight_in(DType::F32, &format!("{name}.{kind}"), 1, 1));
        let weight = model.weight_in(self.dtype(), name, width, depth);
        match self {
            Self::Bf16 => x.linear(weight),
            Self::Fp8 => {
                x.through_fp8(scale("input")).linear(weight).in_f32(|product| product * scale("weight"))
            }
            Self::Fp8Blocks => {
                let scales = model.weight_in(
                    DType::F32,
                    &format!("{name}.blocks"),
                    width,
                    depth.div_ceil(Self::GROUP),
                );
                x.through_fp8(x.fp8_scales(Self::GROUP))
                    .linear(weight.dequantise_blocks([Self::GROUP; 2], scales))
            }
            Self::Int4 => {
                let scales = model.weight(&format!("{name}.scales"), width, depth.div_ceil(Self::GROUP));
                x.linear(weight.dequantise(Self::GROUP, scales, None))
            }
        }
    }
}

pub fn run(args: &Args, table: Table) -> Result<()> {
    let gpu = Gpu::open()?;
    let shapes: Vec<_> =
        args.shapes.iter().flat_map(|&[n, k]| args.rows.iter().map(move |&[m]| (m, n, k))).collect();
    let chain = |&(m, n, k): &(usize, usize, usize)| {
        let (bytes, prompt) = ((n * k * args.weights.dtype().bits()).div_ceil(8), 0..m);
        Chain::new(
            &gpu,
            DType::BF16,
            Bucket::mixed(m, 1),
            vec![prompt],
            [n, bytes],
            |model, index, residual| {
                residual
                    + args.weights.project(
                        model,
                        &format!("w{index}"),
                        random_rows(model, &format!("x{index}"), k),
                        n,
                    )
            },
        )
    };
    let chains: Vec<Chain> = shapes.iter().map(chain).collect::<Result<_>>()?;
    table.row(&[&"m", &"n", &"k", &"us", &"percent"])?;
    for ((m, n, k), timing) in shapes.iter().zip(Chain::time_all(&gpu, &chains)?) {
        let timing = timing?;
        table.row(&[m, n, k, &format!("{:.1}", timing.ns / 1e3), &percent(timing.limit_ns, timing.ns)])?;
    }
    Ok(())
}
