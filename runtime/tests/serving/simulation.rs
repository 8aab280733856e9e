//! Random traffic through a pool that is far too small for it.

use std::collections::BTreeMap;

use fastrand::Rng;
use ingot_runtime::request::{Event, Penalties, Request};
use ingot_runtime::scheduler::{Load, Scheduler, Sequence, SequenceId};
use ingot_runtime::step::Executor;

use crate::mock::{self, Mock, VOCABULARY};

const REQUESTS: u64 = 100_000;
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
    let (mut rng, mut model) = (Rng::with_seed(7), Mock::new(PAGES));
    let mut scheduler = Scheduler::new(model.capacity(), true).unwrap();
    let mut unfinished = BTreeMap::<SequenceId, Unfinished>::new();
    let (mut submitted, mut finished, mut cancelled, mut cache_hits) = (0, 0, 0, 0);

    while submitted < REQUESTS || !unfinished.is_empty() || scheduler.steps_in_flight() > 0 {
        while submitted < REQUESTS && unfinished.len() < MOST_UNFINISHED && rng.bool() {
            let request = random_request(&mut rng);
            let entry = Unfinished {
                expected: mock::expected(&request),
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
            scheduler.commit(model.finish().unwrap());
        }

        for (id, event) in scheduler.events() {
            let entry = unfinished.get_mut(&id).expect("an event came after the end");
            match &event {
                Event::Started { cached_tokens } => cache_hits += u64::from(*cached_tokens > 0),
                Event::PromptScored(scores) => {
                    entry.received.1.extend(scores.iter().map(|score| score.chosen))
                }
                Event::Token { id, .. } => entry.received.0.push(*id),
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
    assert_eq!(finished + cancelled, REQUESTS);
    for (what, count) in
        [("preemptions", preemptions), ("cancellations", cancelled), ("cache hits", cache_hits)]
    {
        assert!(count > REQUESTS / 100, "{count} {what} are too few to prove anything");
    }
}
