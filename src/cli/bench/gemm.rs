use anyhow::Result;
use ingot::ir::Bucket;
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
}

pub fn run(args: &Args, table: Table) -> Result<()> {
    let gpu = Gpu::open()?;
    let shapes: Vec<_> =
        args.shapes.iter().flat_map(|&[n, k]| args.rows.iter().map(move |&[m]| (m, n, k))).collect();
    let chain = |&(m, n, k): &(usize, usize, usize)| {
        Chain::new(&gpu, Bucket::mixed(m, 1), m, [n, 2 * n * k], |model, index, residual| {
            residual
                + random_rows(model, &format!("x{index}"), k).linear(model.weight(&format!("w{index}"), n, k))
        })
    };
    let chains: Vec<Chain> = shapes.iter().map(chain).collect::<Result<_>>()?;
    table.row(&[&"m", &"n", &"k", &"us", &"percent"])?;
    for ((m, n, k), timing) in shapes.iter().zip(Chain::time_all(&gpu, &chains)?) {
        let timing = timing?;
        table.row(&[m, n, k, &format!("{:.1}", timing.ns / 1e3), &percent(timing.limit_ns, timing.ns)])?;
    }
    Ok(())
}
