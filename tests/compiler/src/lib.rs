//! Tests that take a graph through the passes, code generation and the executors.
#![cfg(test)]

mod attention;
mod blocks;
mod golden;
mod gpu;
mod invariance;
mod kernels;
mod models;
mod nvfp4;
mod parallel;
mod plans;
mod random;
mod sampling;
mod steps;
