//! The card that the environment asks for.

use std::env;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};

pub struct Card {
    pub sm: i32,
    pub cores: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
}

pub fn card() -> Result<&'static Card> {
    static CARD: LazyLock<Result<Card>> = LazyLock::new(chosen);
    CARD.as_ref().map_err(|error| anyhow!("{error}"))
}

fn chosen() -> Result<Card> {
    let (sm, cores, shared_kib) = match env::var("INGOT_SIMULATOR_CARD").as_deref().unwrap_or("sm_90") {
        "sm_80" => (80, 108, 163),
        "sm_89" => (89, 142, 99),
        "sm_90" => (90, 132, 227),
        other => bail!("INGOT_SIMULATOR_CARD must be sm_80, sm_89 or sm_90, not {other}"),
    };
    let mebibytes: u32 = env::var("INGOT_SIMULATOR_MEMORY_MIB")
        .map_or(Ok(1024), |text| text.parse())
        .context("INGOT_SIMULATOR_MEMORY_MIB must be a whole number")?;
    Ok(Card { sm, cores, shared_bytes: shared_kib << 10, memory_bytes: (mebibytes as usize) << 20 })
}
