//! Refuses plans and steps that would take a kernel out of bounds, or have two threads share an address.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use ingot_ir::plan::{ARENA_ALIGNMENT, Call, PAGE_TOKENS, Place};
use ingot_ir::{Bucket, DType, Function, Op, Phase, Plan, Rows, Type};
use itertools::Itertools;

use crate::step::{Capacity, Output, Step, Token};

pub fn plan(plan: &Plan) -> Result<()> {
    for schedule in &plan.schedules {
        let logits = Type::new(DType::F32, Rows::Outputs, plan.vocabulary);
        ensure!(holds(plan, schedule.bucket, Place::Arena(schedule.logits), logits), "the logits do not fit");
        for (index, each) in schedule.calls.iter().enumerate() {
            call(plan, schedule.bucket, each).with_context(|| format!("in call {index}"))?;
        }
    }
    Ok(())
}

fn call(plan: &Plan, bucket: Bucket, call: &Call) -> Result<()> {
    let kernel = plan.kernels.get(call.kernel).context("there is no such kernel")?;
    let counts = (kernel.params().count(), kernel.results.len());
    ensure!(counts == (call.arguments.len(), call.results.len()), "the operands do not match the kernel");
    let arguments = call.arguments.iter().copied().zip(kernel.params().map(|param| kernel[param].ty));
    let results = call.results.iter().copied().zip(kernel.results.iter().map(|&result| kernel[result].ty));
    let is_writable = |place: &Place| matches!(place, Place::Arena(_) | Place::Cache(_));
    ensure!(call.results.iter().all(is_writable), "a result has a read-only place");

    let mut taken: Vec<Range<usize>> = Vec::new();
    for (index, (place, ty)) in arguments.chain(results).enumerate() {
        ensure!(holds(plan, bucket, place, ty), "{place:?} cannot hold {ty}");
        if let Place::Arena(offset) = place {
            let bytes = offset..offset + bucket.bytes(ty);
            let is_apart = |other: &Range<usize>| other.end <= bytes.start || bytes.end <= other.start;
            let is_argument = index < call.arguments.len();
            ensure!(is_argument || taken.iter().all(is_apart), "a result overlaps another operand");
            taken.push(bytes);
        }
    }
    ensure!(heads_match(plan, kernel, call), "a cache has another head size");
    Ok(())
}

fn holds(plan: &Plan, bucket: Bucket, place: Place, ty: Type) -> bool {
    match place {
        Place::Arena(offset) => {
            ty.is_activation()
                && offset.is_multiple_of(ARENA_ALIGNMENT)
                && offset.saturating_add(bucket.bytes(ty)) <= plan.arena_bytes
        }
        Place::Weight(index) => plan.weights.get(index).is_some_and(|recipe| recipe.ty == ty),
        Place::Cache(index) => (plan.caches.get(index))
            .is_some_and(|cache| Type::new(cache.dtype, Rows::Cached, cache.heads * cache.head_size) == ty),
        Place::Input(input) => input.ty() == ty,
    }
}

fn heads_match(plan: &Plan, kernel: &Function, call: &Call) -> bool {
    kernel.params().zip(&call.arguments).all(|(param, &place)| {
        kernel.users(param).all(|user| match (place, &kernel[user].op) {
            (Place::Cache(index), &(Op::Append { head } | Op::Attention { head, .. })) => {
                plan.caches[index].head_size == head
            }
            _ => true,
        })
    })
}

pub fn step(step: &Step, capacity: &Capacity, previous_outputs: usize) -> Result<()> {
    let bucket = capacity.buckets.get(step.bucket).context("there is no such bucket")?;
    ensure!(step.tokens.len() <= bucket.tokens && step.outputs.len() <= bucket.outputs, "it is too large");
    let exists = |token: &Token| match *token {
        Token::Known(id) => (id as usize) < capacity.vocabulary,
        Token::Sampled { output } => (output as usize) < previous_outputs,
    };
    ensure!(step.tokens.iter().all(exists), "a token does not exist");
    ensure!(step.pages.iter().all(|&page| (page as usize) < capacity.pages), "a page is outside the pool");

    let mut slots = Vec::with_capacity(step.tokens.len());
    for chunk in &step.chunks {
        let follows = chunk.rows.start == slots.len() && chunk.rows.end <= step.tokens.len();
        ensure!(follows, "the chunks do not partition the tokens");
        let pages = step.pages.get(chunk.pages.clone()).unwrap_or_default();
        for position in chunk.position..chunk.position.saturating_add(chunk.rows.len()) {
            let page = pages.get(position / PAGE_TOKENS).context("a chunk has too few pages")?;
            slots.push((page, position % PAGE_TOKENS));
        }
    }
    ensure!(slots.len() == step.tokens.len(), "the chunks do not partition the tokens");
    ensure!(slots.iter().all_unique(), "two tokens share a place in the cache");

    for (index, output) in step.outputs.iter().enumerate() {
        let has_row = output.row < step.tokens.len() && (bucket.phase == Phase::Mixed || output.row == index);
        ensure!(has_row && can_sample(output, step, capacity.vocabulary), "output {index} is out of range");
    }
    Ok(())
}

fn can_sample(output: &Output, step: &Step, vocabulary: usize) -> bool {
    let exists = |token: u32| (token as usize) < vocabulary;
    step.edits.get(output.edits.clone()).is_some_and(|edits| edits.iter().all(|edit| exists(edit.token)))
        && output.forced.is_none_or(exists)
        && output.mask.is_none_or(|start| start.saturating_add(vocabulary.div_ceil(32)) <= step.masks.len())
}
