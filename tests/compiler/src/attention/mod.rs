//! Attention alone, on a GPU. Each test covers the card's own kernels, and sm_80's built for that card.

mod planted;
mod shapes;
mod tally;
mod trial;
