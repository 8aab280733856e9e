//! The text form, which `Display` writes and `FromStr` reads back. docs/ir.md describes it.

mod parse;
mod print;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Function;

/// Functions are stored as text, which outlives changes to the order of [`crate::Op`]'s variants.
impl Serialize for Function {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Function {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(|error| de::Error::custom(format_args!("{error:#}")))
    }
}
