//! The user's compile cache.

use std::env;

use anyhow::{Context, Result};
use ingot_runtime::artifact::{Cache, cache_dir};

use crate::options::parse_size;

const SIZE_VARIABLE: &str = "INGOT_CACHE_SIZE";
const DEFAULT_SIZE: &str = "2G";

/// The cache under [`cache_dir`], capped at `INGOT_CACHE_SIZE`.
pub fn compile_cache() -> Result<Cache> {
    let size = env::var(SIZE_VARIABLE).ok().filter(|size| !size.is_empty()).unwrap_or(DEFAULT_SIZE.into());
    let max_bytes = parse_size(&size).with_context(|| format!("{SIZE_VARIABLE} is `{size}`"))?;
    Ok(Cache { folder: cache_dir().join("artifacts"), max_bytes: max_bytes as u64 })
}
