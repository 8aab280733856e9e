//! When sequences get drafts, and how many.

use ingot_runtime::request::{Event, Penalties, Request};
use ingot_runtime::scheduler::{Scheduler, Sequence};
use ingot_runtime::speculation::Costs;
use ingot_runtime::step::{Executor, Step};

use crate::mock::{self, Habit, request};

/// Runs the requests one step ahead, checks their tokens, and returns the steps.
fn run(draft: Option<Habit>, costs: Costs, requests: &[Request]) -> Vec<Step> {
    let mut model = mock::speculator(64, draft, costs);
    let mut scheduler = Scheduler::new(model.capacity(), model.speculation(), true).unwrap();
    let mut ids = Vec::new();
    for (request, arrival) in requests.iter().zip(0..) {
        let sequence = Sequence::new(request.clone(), arrival, model.capacity()).unwrap();
        ids.push(sequence.id());
        scheduler.submit(sequence);
    }
    let mut steps = Vec::new();
    loop {
        let step = scheduler.schedule().map(|batch| batch.step.clone());
        step.iter().for_each(|step| model.launch(step).unwrap());
        if scheduler.steps_in_flight() > usize::from(step.is_some()) {
            scheduler.commit(model.finish().unwrap(), model.verdicts());
        } else if step.is_none() {
            break;
        }
        steps.extend(step);
    }
    let mut tokens = vec![Vec::new(); requests.len()];
    for (owner, event) in scheduler.events() {
        if let Event::Token { id, .. } = event {
            tokens[ids.binary_search(&owner).unwrap()].push(id);
        }
    }
    assert!(tokens.into_iter().eq(requests.iter().map(|it| mock::expected_of(Habit::COUNTING, it).0)));
    steps
}

fn drafts(step: &Step) -> usize {
    step.lanes.iter().map(|lane| lane.outputs.len() - 1).sum()
}

fn all_drafts(steps: &[Step]) -> usize {
    steps.iter().map(drafts).sum()
}

#[test]
fn a_perfect_draft_model_gives_five_tokens_a_step_with_the_host_a_step_ahead() {
    let steps = run(Some(Habit::COUNTING), Costs::default(), &[request(0..9, 101)]);
    assert_eq!(steps.len(), 1 + 100 / 5);
    assert!(steps[1..].iter().all(|step| drafts(step) == 4 && !step.lanes[0].awaited.is_empty()));
}

#[test]
fn a_sequence_that_repeats_nothing_runs_plain_steps() {
    let steps = run(None, Costs::default(), &[request(0..3, 4)]);
    assert!(steps.iter().all(|step| step.lanes.is_empty()));
    assert!(all_drafts(&run(None, Costs::default(), &[request(0..103, 4)])) > 0);
}

#[test]
fn a_useless_draft_model_is_only_tried_now_and_then() {
    let steps = run(Some(Habit::RANDOM), Costs { draft_step: 0.3, ..Costs::GPU }, &[request(0..9, 1000)]);
    let tried = |steps: &[Step]| steps.iter().filter(|step| !step.drafting.is_empty()).count();
    assert!(tried(&steps) < 100 && tried(&steps[800..]) > 0, "{}", tried(&steps));
}

#[test]
fn a_larger_batch_gets_fewer_drafts_and_then_none() {
    let longest = |batch| {
        let steps = run(
            Some(Habit::COUNTING),
            Costs { row: 0.5, ..Costs::default() },
            &vec![request(0..9, 6); batch],
        );
        let full = steps.iter().filter(|step| step.chunks.len() == batch);
        full.flat_map(|step| &step.lanes).map(|lane| lane.outputs.len() - 1).max().unwrap_or(0)
    };
    assert!(longest(1) > longest(2), "{} and {}", longest(1), longest(2));
    assert_eq!(longest(5), 0);
}

#[test]
fn drafts_wait_until_every_draw_has_the_same_edits() {
    let steps = |request| run(Some(Habit::COUNTING), Costs::default(), &[request]);
    let penalties = Penalties { presence: 1.0, ..Penalties::default() };
    assert_eq!(all_drafts(&steps(Request { penalties, ..request(0..9, 30) })), 0);
    assert_eq!(all_drafts(&steps(Request { bad_words: vec![vec![1, 1]], ..request(0..9, 30) })), 0);
    let held_back = steps(Request { min_tokens: 10, ..request(0..9, 30) });
    assert_eq!(held_back.iter().position(|step| drafts(step) > 0), Some(10));

    let biased = steps(Request { logit_bias: vec![(3, 1.0)], ..request(0..9, 6) });
    assert!(biased[1].outputs.iter().map(|output| output.edits.clone()).eq((0..5).map(|at| at..at + 1)));
}

#[test]
fn the_draft_model_reads_a_shared_prefix_once() {
    let steps = run(Some(Habit::COUNTING), Costs::default(), &[request(0..140, 40), request(0..141, 40)]);
    let catching_up = steps.iter().flat_map(|step| &step.drafting).filter(|step| step.outputs.is_empty());
    let read: usize = catching_up.map(|step| step.tokens.len()).sum();
    assert!((140..200).contains(&read), "{read}");
    assert!(steps.iter().any(|step| step.lanes.len() == 2));
}
