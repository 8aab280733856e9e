//! The pages of the KV cache, and the prefix cache over them.
//!
//! Steps run in the order that they are launched. So a page is free for later steps as soon as it is
//! released, and readable by later steps as soon as the step that fills it is scheduled.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ingot_ir::plan::PAGE_TOKENS;

/// Names everything that comes before a page.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Prefix {
    Empty {
        salt: Option<Arc<str>>,
        /// A long sequence has other keys for the same tokens.
        is_long: bool,
    },
    /// The serial number of the page before. None is ever reused.
    After(u64),
}

#[derive(PartialEq, Eq, Hash)]
struct Contents {
    prefix: Prefix,
    tokens: [u32; PAGE_TOKENS],
}

#[derive(Clone, Copy)]
struct Cached {
    page: u32,
    serial: u64,
}

#[derive(Default)]
struct Page {
    users: usize,
    contents: Option<Arc<Contents>>,
    /// The page's key in [`Pool::idle`], while it is there.
    released: u64,
}

/// One sequence's pages.
pub struct PageTable {
    pages: Vec<u32>,
    /// How many of them the prefix cache has been told about.
    published: usize,
    /// What those hold.
    prefix: Prefix,
}

impl PageTable {
    pub fn new(salt: Option<Arc<str>>, is_long: bool) -> Self {
        Self { pages: Vec::new(), published: 0, prefix: Prefix::Empty { salt, is_long } }
    }

    /// The pages that hold the first `tokens` tokens.
    pub fn covering(&self, tokens: usize) -> &[u32] {
        &self.pages[..tokens.div_ceil(PAGE_TOKENS)]
    }
}

pub enum Admission {
    Granted {
        cached_tokens: usize,
    },
    /// The step being built fills pages that this sequence can share from the next step on.
    NextStep,
    NoRoom,
}

pub struct Pool {
    pages: Vec<Page>,
    free: Vec<u32>,
    /// Cached pages that nobody uses, the least recently used first.
    idle: BTreeMap<u64, u32>,
    cache: HashMap<Arc<Contents>, Cached>,
    prefix_caching: bool,
    /// Issues serial numbers and release times.
    clock: u64,
    step_start: u64,
}

impl Pool {
    pub fn new(pages: usize, prefix_caching: bool) -> Self {
        Self {
            pages: (0..pages).map(|_| Page::default()).collect(),
            free: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            cache: HashMap::new(),
            prefix_caching,
            clock: 0,
            step_start: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    pub fn used(&self) -> usize {
        self.pages.len() - self.available()
    }

    fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn start_step(&mut self) {
        self.step_start = self.clock;
    }

    /// Gives an empty table room for `length` tokens, sharing what is cached of the `reusable` ones, if that
    /// leaves `spare` pages.
    pub fn admit(
        &mut self,
        table: &mut PageTable,
        reusable: &[u32],
        length: usize,
        spare: usize,
    ) -> Admission {
        let (mut hits, mut prefix) = (Vec::new(), table.prefix.clone());
        for &tokens in reusable.as_chunks().0 {
            let Some(cached) = self.cache.get(&Contents { prefix: prefix.clone(), tokens }) else { break };
            if cached.serial > self.step_start {
                return Admission::NextStep;
            }
            hits.push(cached.page);
            prefix = Prefix::After(cached.serial);
        }
        let shared = hits.iter().filter(|&&page| self.pages[page as usize].users > 0).count();
        if length.div_ceil(PAGE_TOKENS) - shared + spare > self.available() {
            return Admission::NoRoom;
        }
        for &hit in &hits {
            let page = &mut self.pages[hit as usize];
            if page.users == 0 {
                self.idle.remove(&page.released);
            }
            page.users += 1;
        }
        *table = PageTable { published: hits.len(), pages: hits, prefix };
        self.grow(table, length);
        Admission::Granted { cached_tokens: table.published * PAGE_TOKENS }
    }

    /// Adds pages until `length` tokens fit, and says whether there were enough.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> bool {
        while table.pages.len() * PAGE_TOKENS < length {
            let Some(page) = self.free.pop().or_else(|| self.evict()) else { return false };
            self.pages[page as usize].users = 1;
            table.pages.push(page);
        }
        true
    }

    fn evict(&mut self) -> Option<u32> {
        let (_, page) = self.idle.pop_first()?;
        if let Some(contents) = self.pages[page as usize].contents.take() {
            self.cache.remove(&contents);
        }
        Some(page)
    }

    /// Offers the pages that `computed` fills to later sequences.
    pub fn publish(&mut self, table: &mut PageTable, computed: &[u32]) {
        if !self.prefix_caching {
            return;
        }
        for &tokens in computed.as_chunks().0.iter().skip(table.published) {
            let page = table.pages[table.published];
            let contents = Arc::new(Contents { prefix: table.prefix.clone(), tokens });
            // If another sequence got there first, this one's copy stays private.
            let cached = self.cache.entry(contents.clone()).or_insert_with(|| {
                self.pages[page as usize].contents = Some(contents);
                self.clock += 1;
                Cached { page, serial: self.clock }
            });
            table.prefix = Prefix::After(cached.serial);
            table.published += 1;
        }
    }

    pub fn release(&mut self, table: PageTable) {
        // The last page goes first, since a page is useless once the one before it has been evicted.
        for &index in table.pages.iter().rev() {
            let page = &mut self.pages[index as usize];
            page.users -= 1;
            match (page.users, &page.contents) {
                (0, None) => self.free.push(index),
                (0, Some(_)) => {
                    self.clock += 1;
                    page.released = self.clock;
                    self.idle.insert(self.clock, index);
                }
                _ => {}
            }
        }
    }
}
