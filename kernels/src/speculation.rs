//! The host's side of cuda/speculation.cuh, which documents the fields. Addresses are the device's.

use bytemuck::{Pod, Zeroable};

pub const MAX_DRAFTS: usize = 15;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Lane {
    pub row: u32,
    pub rows: u32,
    pub pages: u32,
    pub position: u32,
    pub first_output: u32,
    pub outputs: u32,
    pub offset: i32,
    pub first_awaited: u32,
    pub awaited: u32,
    pub first_check: u32,
    pub drafted: i32,
    pub known: [u32; 2],
    pub guess: [u32; 2 * MAX_DRAFTS + 1],
    pub keys: [u64; 2 * MAX_DRAFTS + 1],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settling {
    pub count: u64,
    pub lanes: u64,
    pub header: u64,
    pub pages: u64,
    pub token_ids: u64,
    pub positions: u64,
    pub slots: u64,
    pub outputs: u64,
    pub decode_items: u64,
    pub sampled: u64,
    pub drafted: u64,
    pub awaited_checks: u64,
    pub checks: u64,
}
