//! The first few layers of a model, fused in every way that tuning may try.

use anyhow::Result;
use ingot_ir::plan::Schedule;
use ingot_ir::{Bucket, Plan};
use ingot_models::Config;
use ingot_passes::{Options, Variant};
use itertools::{Itertools, iproduct};

use crate::{Compilation, settings};

/// Enough to have every kind of matmul, and to keep the weights out of L2.
const LAYERS: usize = 5;

pub struct Variants {
    /// Has a schedule for each variant of each bucket, so that all share their weights and their arena.
    plan: Plan,
    /// Of each schedule.
    variants: Vec<Variant>,
}

impl Variants {
    pub fn new(whole: &Compilation) -> Result<Self> {
        let num_hidden_layers = whole.config.num_hidden_layers.min(LAYERS);
        let short =
            Compilation { config: Config { num_hidden_layers, ..whole.config.clone() }, ..whole.clone() };
        let usual = settings::pass_options(&whole.settings)?;
        let (buckets, variants) = iproduct!(usual.buckets.iter().copied(), Variant::ALL).unzip();
        let options = Options { buckets, variants, ..usual };
        Ok(Self { plan: short.plan_with(&options, &|_, _| {})?, variants: options.variants })
    }

    /// The variants that give this bucket other kernels, each with its estimated time over the usual one's.
    pub fn others(&self, bucket: Bucket) -> Vec<(Variant, f64)> {
        let kernels = |schedule: &Schedule| schedule.calls.iter().map(|call| call.kernel).collect_vec();
        let own = self.schedules().filter(|(_, schedule)| schedule.bucket == bucket);
        let mut distinct = own.unique_by(|(_, schedule)| kernels(schedule));
        let Some((_, usual)) = distinct.next() else { return Vec::new() };
        distinct.map(|(variant, it)| (variant, it.estimated_ns as f64 / usual.estimated_ns as f64)).collect()
    }

    /// A plan with the chosen variant of each bucket that has one.
    pub fn plan(&self, chosen: impl Fn(Bucket) -> Option<Variant>) -> Plan {
        let schedules =
            self.schedules().filter(|&(variant, schedule)| chosen(schedule.bucket) == Some(variant));
        Plan { schedules: schedules.map(|(_, schedule)| schedule.clone()).collect(), ..self.plan.clone() }
    }

    fn schedules(&self) -> impl Iterator<Item = (Variant, &Schedule)> {
        self.variants.iter().copied().zip(&self.plan.schedules)
    }
}
