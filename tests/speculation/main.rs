//! Speculation with a real, tiny model. Drafts are priced at nothing here, so that every step has them.

mod cpu;
mod gpu;
mod support;
