//! Ingot.
