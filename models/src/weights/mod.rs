//! The values behind a plan's weight recipes.

mod checkpoint;
mod dummy;
mod elements;
mod files;
mod groups;
mod pickle;
#[cfg(test)]
mod quantised_tests;
mod shards;
pub(crate) mod stacked;
mod stored;
#[cfg(test)]
mod tests;
mod torch;
mod view;
mod viewed;

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use ingot_ir::interpret::Matrix;
use ingot_ir::plan::{Part, Recipe, Source};
use ingot_ir::{Rows, Type};

use checkpoint::Checkpoint;
pub(crate) use checkpoint::unwrapped;
pub use elements::decode;
use elements::encode;
pub use files::{ENTRY_FILES, weight_files};
pub use view::{Packing, View};

/// A source of weight values that many threads can read at once.
#[derive(Clone)]
pub struct Weights {
    origin: Arc<Origin>,
    /// Whose shards it reads.
    rank: usize,
}

enum Origin {
    Checkpoint(Checkpoint),
    Dummy,
    Function(Box<MakeMatrix>),
}

type MakeMatrix = dyn Fn(&str, Type) -> Arc<Matrix> + Send + Sync;

impl Weights {
    fn new(origin: Origin) -> Self {
        Self { origin: Arc::new(origin), rank: 0 }
    }

    /// Maps the weight files in `folder`, sharded or not. Only their headers are read.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(Origin::Checkpoint(Checkpoint::open(folder.as_ref())?)))
    }

    /// Repeatable random weights of any shape, scaled so that activations stay near 1.
    pub fn dummy() -> Self {
        Self::new(Origin::Dummy)
    }

    /// Asks `weight` for a tensor, by name and type, and keeps the answer.
    pub fn from_fn(weight: impl Fn(&str, Type) -> Matrix + Send + Sync + 'static) -> Self {
        let made: Mutex<HashMap<(String, Type), Arc<Matrix>>> = Mutex::default();
        Self::new(Origin::Function(Box::new(move |name, ty| {
            let mut made = made.lock().unwrap_or_else(PoisonError::into_inner);
            made.entry((name.to_owned(), ty)).or_insert_with(|| weight(name, ty).into()).clone()
        })))
    }

    /// The same weights, as this rank has them.
    pub fn of_rank(&self, rank: usize) -> Self {
        Self { rank, ..self.clone() }
    }

    /// Names the first tensor that is missing, misshapen or of no use to these recipes.
    pub fn check(&self, recipes: &[Recipe]) -> Result<()> {
        let Origin::Checkpoint(checkpoint) = &*self.origin else { return Ok(()) };
        checkpoint.check(recipes.iter().flat_map(shards::whole_tensors).flat_map(|tensor| {
            self.parts(&tensor, 0..usize::MAX).into_iter().map(move |(_, part)| (part, tensor.ty))
        }))
    }

    /// Whether the checkpoint stores an LM head beside its embeddings, and the two differ.
    pub fn has_own_head(&self) -> bool {
        matches!(&*self.origin, Origin::Checkpoint(checkpoint) if checkpoint.has_own_head())
    }

    /// Fills `into`, which must be exactly that long, with these rows of the recipe in the recipe's type.
    pub fn read(&self, recipe: &Recipe, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        let ty = recipe.ty;
        ensure!(
            rows.end * ty.row_bytes() <= recipe.bytes() && into.len() == rows.len() * ty.row_bytes(),
            "cannot read rows {rows:?} of {ty:?} into {} bytes",
            into.len()
        );
        if let Source::Table(table) = &recipe.source {
            let values: Vec<f32> = table.iter().skip(rows.start * ty.cols).map(|value| value.get()).collect();
            encode(ty.dtype, &values, into);
        }
        for (first, part) in self.parts(recipe, rows.clone()) {
            let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows));
            let into = &mut into[(start - rows.start) * ty.row_bytes()..(end - rows.start) * ty.row_bytes()];
            match part.shard {
                Some(shard) => self.read_shard(&part, shard, ty, start - first..end - first, into)?,
                None => self.read_part(&part, ty, start - first..end - first, into)?,
            }
        }
        Ok(())
    }

    /// The tensors that hold these rows of a recipe, each after the row at which it starts.
    fn parts(&self, recipe: &Recipe, rows: Range<usize>) -> Vec<(usize, Part)> {
        let (mut found, mut first) = (Vec::new(), 0);
        let Source::Stack(parts) = &recipe.source else { return found };
        for part in parts {
            let within = rows.start.saturating_sub(first)..rows.end.saturating_sub(first).min(part.rows);
            match *self.origin {
                _ if within.is_empty() => {}
                Origin::Checkpoint(_) if part.shard.is_none() => {
                    found.extend(stacked::parts(part, within).map(|(row, part)| (first + row, part)));
                }
                _ => found.push((first, part.clone())),
            }
            first += part.rows;
        }
        found
    }

    fn read_part(&self, part: &Part, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        match &*self.origin {
            Origin::Checkpoint(checkpoint) => match checkpoint.find(part, ty)? {
                Some(tensor) => tensor.read(ty, rows, into)?,
                None => encode(ty.dtype, &vec![1.0; rows.len() * ty.cols], into),
            },
            Origin::Dummy => dummy::read(part, ty, rows, into),
            Origin::Function(weight) => {
                let matrix = weight(&part.name, Type { rows: Rows::Fixed(part.rows), ..ty });
                let fits = matrix.len() == part.rows && matrix.iter().all(|row| row.len() == ty.cols);
                ensure!(fits, "weight `{}` must have {} rows of {}", part.name, part.rows, ty.cols);
                encode(ty.dtype, &matrix[rows].concat(), into);
            }
        }
        Ok(())
    }
}
