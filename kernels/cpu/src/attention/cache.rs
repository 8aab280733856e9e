//! Pages of keys or of values, kept as panels so that attention multiplies them where they lie.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use ingot_ir::DType;
use ingot_ir::plan::{CacheLayout, PAGE_TOKENS};

use crate::panel::Product;
use crate::panel::encoding::{Bf16, F16, F32, Fp8};
use crate::{Buffer, InstructionSet, convert};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A panel's rows are tokens.
    Keys,
    /// A panel's rows are columns of a head.
    Values,
}

pub struct Cache {
    pub layout: CacheLayout,
    pub(super) role: Role,
    pub(super) lanes: usize,
    /// The head size, rounded up to whole vectors.
    pub(super) padded_head: usize,
    instructions: InstructionSet,
    pages: Arc<Buffer>,
    /// Where this cache's share of the first page starts, and the bytes from there to the next.
    start: usize,
    page_stride: usize,
}

impl Cache {
    /// Makes caches whose pages of the same number lie together, so that a pool on huge pages is resident
    /// only as far as it is used. With `poison`, they start as NaN.
    pub fn pool(
        instructions: InstructionSet,
        caches: &[(CacheLayout, Role)],
        pages: usize,
        poison: bool,
    ) -> Result<Vec<Self>> {
        let lanes = instructions.traits().lanes;
        let padded_head = |layout: CacheLayout| layout.head_size.next_multiple_of(lanes);
        let share =
            |layout: CacheLayout| CacheLayout { head_size: padded_head(layout), ..layout }.page_bytes();
        let page_stride = caches.iter().map(|&(layout, _)| share(layout)).sum();
        let (pages, mut end) = (Arc::new(Buffer::new(pages * page_stride, poison)?), 0);
        let cache = |&(layout, role): &(CacheLayout, Role)| {
            let start = end;
            end += share(layout);
            Self {
                layout,
                role,
                lanes,
                padded_head: padded_head(layout),
                instructions,
                pages: pages.clone(),
                start,
                page_stride,
            }
        };
        Ok(caches.iter().map(cache).collect())
    }

    /// Stores one head of the token at this place in a page.
    ///
    /// # Safety
    ///
    /// Meanwhile no other thread may attend to this cache, or store the same head of the same token.
    pub unsafe fn store(&self, page: usize, head: usize, token: usize, values: &[f32]) {
        assert!(token < PAGE_TOKENS && values.len() == self.layout.head_size, "out of bounds");
        let (dtype, mut narrowed) = (self.layout.dtype, [0u32; 128]);
        for (values, first) in values.chunks(narrowed.len()).zip((0..).step_by(narrowed.len())) {
            let bytes = &mut cast_slice_mut(&mut narrowed)[..values.len() * dtype.bytes()];
            convert::narrow(dtype, values, bytes);
            let places = (first..).map(self.places(page, head, token));
            // SAFETY: these elements are this head's of this token, which the caller has to itself.
            unsafe {
                match dtype.bytes() {
                    1 => self.pages.scatter::<u8>(places, bytes),
                    2 => self.pages.scatter::<u16>(places, cast_slice(bytes)),
                    _ => self.pages.scatter::<u32>(places, cast_slice(bytes)),
                }
            }
        }
    }

    /// Reads bytes as they would lie if the cache were laid out as [`CacheLayout`] says.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let CacheLayout { dtype, heads, head_size } = self.layout;
        for (at, byte) in (offset..).zip(into) {
            let (row, col) = (at / dtype.bytes() / head_size, at / dtype.bytes() % head_size);
            let place =
                self.places(row / PAGE_TOKENS / heads, row / PAGE_TOKENS % heads, row % PAGE_TOKENS)(col);
            *byte = self.pages.get(place * dtype.bytes()..(place + 1) * dtype.bytes())[at % dtype.bytes()];
        }
    }

    /// Which element of the pages holds each column of one head of a token.
    fn places(&self, page: usize, head: usize, token: usize) -> impl Fn(usize) -> usize + use<> {
        let (start, lanes) = (self.head_bytes(page, head).start / self.layout.dtype.bytes(), self.lanes);
        let (role, padded_head) = (self.role, self.padded_head);
        // The count of lanes is a power of two.
        let place = move |row: usize, col: usize, cols: usize| {
            (row & !(lanes - 1)) * cols + col * lanes + (row & (lanes - 1))
        };
        move |col| {
            start
                + match role {
                    Role::Keys => place(token, col, padded_head),
                    Role::Values => place(col, token, PAGE_TOKENS),
                }
        }
    }

    pub(super) fn panel_bytes(&self) -> usize {
        let columns = if self.role == Role::Keys { self.padded_head } else { PAGE_TOKENS };
        self.lanes * columns * self.layout.dtype.bytes()
    }

    pub(super) fn panels(&self, page: usize, head: usize) -> &[u8] {
        self.pages.get(self.head_bytes(page, head))
    }

    /// Runs a product of this cache's panels.
    pub(super) fn multiply(&self, product: Product) {
        match self.layout.dtype {
            DType::BF16 => product.run::<Bf16>(self.instructions),
            DType::F16 => product.run::<F16>(self.instructions),
            DType::E4M3 => product.run::<Fp8>(self.instructions),
            DType::F32 | DType::I32 => product.run::<F32>(self.instructions),
            DType::U4 | DType::E2M1 => unreachable!("no cache has four bits"),
        }
    }

    fn head_bytes(&self, page: usize, head: usize) -> Range<usize> {
        assert!(head < self.layout.heads, "out of bounds");
        let len = PAGE_TOKENS * self.padded_head * self.layout.dtype.bytes();
        let start = page * self.page_stride + self.start + head * len;
        start..start + len
    }
}
