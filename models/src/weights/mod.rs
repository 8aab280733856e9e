//! The values behind a plan's weight recipes.

mod checkpoint;
mod dummy;
mod elements;
mod files;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use ingot_ir::interpret::Matrix;
use ingot_ir::plan::{Part, Recipe, Source};
use ingot_ir::{Rows, Type};

use checkpoint::Checkpoint;
use elements::encode;
pub use files::{INDEX_FILE, weight_files};

/// A source of weight values that many threads can read at once.
pub struct Weights(Origin);

enum Origin {
    Checkpoint(Checkpoint),
    Dummy,
    Function(Box<MakeMatrix>),
}

type MakeMatrix = dyn Fn(&str, Type) -> Matrix + Send + Sync;

impl Weights {
    /// Maps the safetensors files in `folder`, sharded or not. Only their headers are read.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Origin::Checkpoint(Checkpoint::open(folder.as_ref())?)))
    }

    /// Repeatable random weights of any shape, scaled so that activations stay near 1.
    pub fn dummy() -> Self {
        Self(Origin::Dummy)
    }

    /// Asks `weight` for a tensor, by name and type, at every read of it.
    pub fn from_fn(weight: impl Fn(&str, Type) -> Matrix + Send + Sync + 'static) -> Self {
        Self(Origin::Function(Box::new(weight)))
    }

    /// Names the first tensor that is missing, misshapen or of no use to these recipes.
    pub fn check(&self, recipes: &[Recipe]) -> Result<()> {
        let Origin::Checkpoint(checkpoint) = &self.0 else { return Ok(()) };
        checkpoint
            .check(recipes.iter().flat_map(|recipe| parts(recipe).iter().map(|part| (part, recipe.ty.cols))))
    }

    /// Whether the checkpoint stores an LM head beside its embeddings, and the two differ.
    pub fn has_own_head(&self) -> bool {
        matches!(&self.0, Origin::Checkpoint(checkpoint) if checkpoint.has_own_head())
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
        let mut first = 0;
        for part in parts(recipe) {
            let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows));
            if start < end {
                let into =
                    &mut into[(start - rows.start) * ty.row_bytes()..(end - rows.start) * ty.row_bytes()];
                self.read_part(part, ty, start - first..end - first, into)?;
            }
            first += part.rows;
        }
        Ok(())
    }

    /// The recipe's bytes in place, if it is one stored tensor of the right type, aligned for that type.
    pub fn mapped(&self, recipe: &Recipe) -> Option<&[u8]> {
        let (Origin::Checkpoint(checkpoint), [part]) = (&self.0, parts(recipe)) else { return None };
        let (tensor, stored) = checkpoint.find(part, recipe.ty.cols).ok()?;
        let is_aligned = tensor.bytes().as_ptr().addr().is_multiple_of(stored.bytes());
        (stored == recipe.ty.dtype && is_aligned).then(|| tensor.bytes())
    }

    fn read_part(&self, part: &Part, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        match &self.0 {
            Origin::Checkpoint(checkpoint) => {
                let (tensor, stored) = checkpoint.find(part, ty.cols)?;
                tensor.read(stored, ty, rows, into)?;
            }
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

fn parts(recipe: &Recipe) -> &[Part] {
    match &recipe.source {
        Source::Stack(parts) => parts,
        Source::Table(_) => &[],
    }
}
