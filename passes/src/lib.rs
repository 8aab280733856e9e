//! Ingot's compiler passes.
