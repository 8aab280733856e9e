//! Reads one rank's part of a tensor. It is cut after any view, so every format can be shared out.

use std::ops::Range;

use anyhow::{Result, ensure};
use ingot_ir::parallel::{Axis, Shard};
use ingot_ir::plan::{Part, Recipe, Source};
use ingot_ir::{Rows, Type};

use super::Weights;

/// A recipe for all of each tensor that this one reads.
pub fn whole_tensors(recipe: &Recipe) -> Vec<Recipe> {
    match &recipe.source {
        Source::Stack(parts) => parts.iter().map(|part| whole_tensor(part, recipe.ty)).collect(),
        Source::Table(_) => Vec::new(),
    }
}

fn whole_tensor(part: &Part, stack: Type) -> Recipe {
    let own = Type { rows: Rows::Fixed(part.rows), ..stack };
    let ty = part.shard.map_or(own, |shard| shard.whole_of(own));
    let whole = Part { name: part.name.clone(), rows: ty.fixed_rows().unwrap_or(0), shard: None };
    Recipe { ty, source: Source::Stack(vec![whole]) }
}

impl Weights {
    /// Fills `into` with these rows of the shard, each of type `ty`.
    pub(super) fn read_shard(
        &self,
        part: &Part,
        shard @ Shard { axis, cut }: Shard,
        ty: Type,
        rows: Range<usize>,
        into: &mut [u8],
    ) -> Result<()> {
        let fits = shard.fits(Type { rows: Rows::Fixed(part.rows), ..ty }, self.rank + 1);
        ensure!(fits, "rank {} has no shard of `{}`", self.rank, part.name);
        let whole = whole_tensor(part, ty);
        match axis {
            Axis::Rows => (rows.start / cut.width..rows.end.div_ceil(cut.width)).try_for_each(|period| {
                let run = rows.start.max(period * cut.width)..rows.end.min((period + 1) * cut.width);
                let into =
                    &mut into[(run.start - rows.start) * ty.row_bytes()..][..run.len() * ty.row_bytes()];
                let first = cut.source(self.rank, run.start);
                self.read(&whole, first..first + run.len(), into)
            }),
            // A view may need a row's other columns, as for its FP8 scale.
            Axis::Columns => {
                let mut wide = vec![0; rows.len() * whole.ty.row_bytes()];
                self.read(&whole, rows, &mut wide)?;
                let (own, bytes) = (cut.of_rank(self.rank), |cols| Type { cols, ..ty }.row_bytes());
                for (into, period) in into.chunks_mut(bytes(cut.width)).zip(wide.chunks(bytes(cut.period))) {
                    into.copy_from_slice(&period[bytes(own.start)..bytes(own.end)]);
                }
                Ok(())
            }
        }
    }
}
