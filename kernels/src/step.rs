//! The host's side of cuda/step.cuh, which documents the fields. Addresses are the device's.

use bytemuck::{Pod, Zeroable};

pub const MAX_TOP_LOGPROBS: usize = 32;
pub const PREFETCHING_BLOCKS: usize = 128;
pub const BLOCK_PIECES: usize = 12;
pub const PIECE_BYTES: usize = 4096;

#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct DecodeItem {
    pub row: u32,
    pub pages: u32,
    pub length: u32,
    pub begin: u32,
    pub end: u32,
    pub first_place: u32,
    pub place: u32,
    pub padding: u32,
}

#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct PrefillItem {
    pub row: u32,
    pub pages: u32,
    pub begin: u32,
    pub position: u32,
    pub tokens: u32,
    pub part: i32,
    pub padding: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Member {
    pub row: u32,
    pub first_place: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Output {
    pub key: u64,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub top_k: u32,
    pub forced: i32,
    pub top_logprobs: i32,
    pub mask: i32,
    pub first_edit: u32,
    pub edits: u32,
    pub padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Edit {
    pub token: u32,
    pub penalty: f32,
    pub bias: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Report {
    pub token: i32,
    pub rank: u32,
    pub logprob: f32,
    pub top_tokens: [u32; MAX_TOP_LOGPROBS],
    pub top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub tokens: u32,
    pub outputs: u32,
    pub decode_items: u32,
    pub prefill_items: u32,
    pub pages: u32,
    pub padding: u32,
    pub edits: u64,
    pub masks: u64,
    pub reports: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Upcoming {
    pub keys: u64,
    pub values: u64,
    pub page_bytes: u64,
    pub wanted_pages: u32,
    pub first_piece: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Step {
    pub header: u64,
    pub token_ids: u64,
    pub slots: u64,
    pub outputs: u64,
    pub decode_items: u64,
    pub prefill_items: u64,
    pub members: u64,
    pub pages: u64,
    pub sampled: u64,
    pub scratch: u64,
    pub mailbox: u64,
    pub counters: u64,
    pub began: u64,
    pub upcoming: Upcoming,
}
