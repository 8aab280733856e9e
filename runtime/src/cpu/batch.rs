//! A step's tokens, laid out as kernels read them.

use ingot_cpu_kernels::attention::{SPAN_TOKENS, Span};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Input, Rows};

use crate::step::{Step, Token};

#[derive(Default)]
pub struct Batch {
    tokens: Vec<Entry>,
    output_rows: Vec<usize>,
    /// These partition the tokens, and none crosses a multiple of [`SPAN_TOKENS`] rows.
    pub spans: Vec<Span>,
    pub page_table: Vec<u32>,
}

struct Entry {
    id: u32,
    position: usize,
    page: usize,
    is_long: bool,
}

impl Batch {
    /// Takes on a checked step, given the tokens that the previous one sampled.
    pub fn fill(&mut self, step: &Step, sampled: &[u32]) {
        self.tokens.clear();
        self.spans.clear();
        self.output_rows.clear();
        self.output_rows.extend(step.outputs.iter().map(|output| output.row));
        self.page_table.clone_from(&step.pages);
        for chunk in &step.chunks {
            let is_long = step.long_rows.contains(&chunk.rows);
            for (row, position) in chunk.rows.clone().zip(chunk.position..) {
                let id = match step.tokens[row] {
                    Token::Known(id) => id,
                    Token::Sampled { output } => sampled[output as usize],
                };
                let first_page = chunk.pages.start;
                let page = step.pages[first_page + position / PAGE_TOKENS] as usize;
                self.tokens.push(Entry { id, position, page, is_long });
                if row == chunk.rows.start || row.is_multiple_of(SPAN_TOKENS) {
                    let end = chunk.rows.end.min((row + 1).next_multiple_of(SPAN_TOKENS));
                    self.spans.push(Span { rows: row..end, position, first_page });
                }
            }
        }
    }

    /// How many rows a value really has in this step.
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens | Rows::Cached => self.tokens.len(),
            Rows::Outputs => self.output_rows.len(),
            Rows::Fixed(rows) => rows,
        }
    }

    pub fn input(&self, input: Input, row: usize) -> f32 {
        match input {
            Input::TokenIds => self.tokens[row].id as f32,
            Input::Positions => self.tokens[row].position as f32,
            Input::LongerThan(_) => self.tokens[row].is_long.into(),
            Input::OutputRows => self.output_rows[row] as f32,
        }
    }

    /// The page that caches this row's token, and the token's place in it.
    pub fn slot(&self, row: usize) -> (usize, usize) {
        (self.tokens[row].page, self.tokens[row].position % PAGE_TOKENS)
    }
}
