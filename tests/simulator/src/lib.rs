//! A functional simulator of a GPU, which `tests/simulate.sh` loads in place of `libcuda` and `libnvrtc`.
//!
//! ```text
//! source ─ nvrtc ─▶ PTX ─ ptx ─▶ statements ─ layout, instructions ─▶ kernel
//!                                      driver ─▶ launch ▸ warp ▸ machine ◀┘
//! ```

mod block;
mod card;
mod driver;
mod global;
mod instructions;
mod kernel;
mod launch;
mod layout;
mod listing;
mod machine;
mod minifloat;
mod nvrtc;
mod ptx;
mod registers;
mod scanner;
mod tensor_map;
#[cfg(test)]
mod tests;
mod warp;

/// Fills whatever has not been written. All ones is a NaN in every float type.
const POISON: u8 = 0xff;
