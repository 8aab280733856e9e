//! Random traffic through a pool that is far too small for it.

use std::collections::BTreeMap;

use fastrand::Rng;
use ingot_runtime::request::{Event, Penalties, Request};
use ingot_runtime::scheduler::{Load, Scheduler, Sequence, SequenceId};
use ingot_runtime::speculation::Costs;
use ingot_runtime::step::{Draw, Executor};

use crate::mock::{self, Habit, Mock, VOCABULARY};

const PAGES: usize = 7;
const MOST_UNFINISHED: usize = 12;
/// The oldest request advances at least every other step. A prompt of 250 tokens that is scored one token a
/// step is the slowest there can be.
const MOST_STEPS_AS_OLDEST: usize = 2 * (250 + 24);

fn random_request(rng: &mut Rng) -> Request {
    let family = rng.u32(..3);
    let shared = (0..rng.u32(..190)).map(|position| position * family);
    let own: Vec<_> = (0..rng.usize(1..60)).map(|_| rng.u32(..)).collect();
    Request {
        stop_tokens: vec![rng.u32(..VOCABULARY)],
        prompt_logprobs: (rng.u8(..40) == 0).then_some(0),
        logprobs: rng.bool().then_some(0),
        draw: Draw { key: rng.u64(..), ..Draw::default() },
        penalties: Penalties { presence: if rng.u8(..4) == 0 { 1.0 } else { 0.0 }, ..Penalties::default() },
        cache_salt: (rng.u8(..20) == 0).then(|| "salt".into()),
        ..mock::request(shared.chain(own), rng.usize(1..24))
    }
}

struct Unfinished {
    expected: (Vec<u32>, Vec<f32>),
    received: (Vec<u32>, Vec<f32>),
    steps_as_oldest: usize,
}

#[test]
fn every_request_finishes_once_with_its_own_answer_and_no_page_leaks() {
    simulate(100_000, &mut Mock::new(PAGES), Habit::RANDOM);
}

#[test]
fn drafts_by_lookup_change_no_answer() {
    let rejected = simulate(30_000, &mut mock::speculator(PAGES, None, Costs::default()), Habit::COUNTING);
    assert!(rejected.len() > 3_000, "{} rejections", rejected.len());
}

#[test]
fn drafts_of_a_model_change_no_answer_and_fail_only_where_the_models_differ() {
    let mut model = mock::speculator(PAGES, Some(Habit::MISCOUNTING), Costs::default());
    let rejected = simulate(30_000, &mut model, Habit::COUNTING);
    assert!(rejected.len() > 3_000, "{} rejections", rejected.len());
    assert!(rejected.into_iter().all(mock::is_hard), "the draft model's cache went wrong");
}

/// Returns each token that was drawn in place of a draft.
fn simulate(requests: u64, model: &mut dyn Executor, habit: Habit) -> Vec<u32> {
    let mut rng = Rng::with_seed(7);
    let mut scheduler = Scheduler::new(model.capacity(), model.speculation(), true).unwrap();
    let (mut accepted, mut rejected) = (0, Vec::new());
    let mut unfinished = BTreeMap::<SequenceId, Unfinished>::new();
    let (mut submitted, mut finished, mut cancelled, mut cache_hits) = (0, 0, 0, 0);

    while submitted < requests || !unfinished.is_empty() || scheduler.steps_in_flight() > 0 {
        while submitted < requests && unfinished.len() < MOST_UNFINISHED && rng.bool() {
            let request = random_request(&mut rng);
            let entry = Unfinished {
                expected: mock::expected_of(habit, &request),
                received: Default::default(),
                steps_as_oldest: 0,
            };
            let sequence = Sequence::new(request, submitted, model.capacity()).unwrap();
            unfinished.insert(sequence.id(), entry);
            scheduler.submit(sequence);
            submitted += 1;
        }
        if let Some(&id) = unfinished.keys().nth(rng.usize(..30 * MOST_UNFINISHED)) {
            scheduler.cancel(id);
            unfinished.remove(&id);
            cancelled += 1;
        }

        let launched = scheduler.schedule().map(|batch| model.launch(&batch.step).unwrap()).is_some();
        assert!(
            launched || scheduler.steps_in_flight() > 0 || unfinished.is_empty(),
            "the scheduler is stuck"
        );
        if let Some(oldest) = unfinished.values_mut().next().filter(|_| launched) {
            oldest.steps_as_oldest += 1;
            assert!(oldest.steps_as_oldest <= MOST_STEPS_AS_OLDEST, "the oldest request is starving");
        }
        if scheduler.steps_in_flight() > usize::from(launched) {
            let samples = model.finish().unwrap();
            for verdict in model.verdicts() {
                accepted += verdict.accepted as u64;
                let last = &samples[verdict.outputs.start + verdict.accepted];
                rejected.extend(last.token.filter(|_| verdict.accepted < verdict.drafts()));
            }
            scheduler.commit(samples, model.verdicts());
        }

        for (id, event) in scheduler.events() {
            let entry = unfinished.get_mut(&id).expect("an event came after the end");
            match &event {
                Event::Started { cached_tokens } => cache_hits += u64::from(*cached_tokens > 0),
                Event::PromptScored(scores) => {
                    entry.received.1.extend(scores.iter().map(|score| score.chosen))
                }
                Event::Token { id, logprobs, .. } => {
                    entry.received.0.push(*id);
                    entry.received.1.extend(logprobs.iter().map(|logprobs| logprobs.chosen));
                }
                Event::Unsatisfiable(reason) | Event::Failed(reason) => panic!("{reason}"),
            }
            if event.is_last() {
                assert_eq!(entry.received, entry.expected);
                unfinished.remove(&id);
                finished += 1;
            }
        }
    }

    let Load { running, waiting, used_pages, preemptions } = scheduler.load();
    assert_eq!((running, waiting, used_pages), (0, 0, 0));
    assert_eq!(finished + cancelled, requests);
    for (what, count) in
        [("preemptions", preemptions), ("cancellations", cancelled), ("cache hits", cache_hits)]
    {
        assert!(count > requests / 100, "{count} {what} are too few to prove anything");
    }
    assert_eq!(accepted > requests / 4, model.speculation().is_some(), "{accepted} drafts were accepted");
    rejected
}
