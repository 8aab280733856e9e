//! One rule of scheduling in each test.

use ingot_ir::Bucket;
use ingot_runtime::request::{Event, InvalidRequest, Penalties, Request};
use ingot_runtime::scheduler::{Scheduler, Sequence, SequenceId};
use ingot_runtime::step::{Draw, Executor, Sample, Step, Token};

use crate::mock::{self, Mock, request};

struct Bench {
    scheduler: Scheduler,
    model: Mock,
    arrivals: u64,
}

impl Bench {
    fn new(pages: usize) -> Self {
        let model = Mock::new(pages);
        Self { scheduler: Scheduler::new(model.capacity(), None, true).unwrap(), model, arrivals: 0 }
    }

    fn submit(&mut self, request: Request) -> SequenceId {
        self.arrivals += 1;
        let sequence = Sequence::new(request, self.arrivals, self.model.capacity()).unwrap();
        let id = sequence.id();
        self.scheduler.submit(sequence);
        id
    }

    fn launch(&mut self) -> Option<Step> {
        let step = self.scheduler.schedule()?.step.clone();
        self.model.launch(&step).unwrap();
        Some(step)
    }

    fn commit(&mut self) {
        self.scheduler.commit(self.model.finish().unwrap(), &[]);
    }

    /// Runs everything to its end, without running ahead.
    fn run(&mut self) -> Vec<Step> {
        std::iter::from_fn(|| self.launch().inspect(|_| self.commit())).collect()
    }

    fn cached_tokens(&mut self, request: Request) -> usize {
        self.submit(request);
        self.run();
        match self.scheduler.events().next() {
            Some((_, Event::Started { cached_tokens })) => cached_tokens,
            other => panic!("{other:?}"),
        }
    }
}

/// Each chunk's first position and length.
fn chunks(step: &Step) -> Vec<(usize, usize)> {
    step.chunks.iter().map(|chunk| (chunk.position, chunk.rows.len())).collect()
}

#[test]
fn a_long_prompt_is_chunked_beside_decodes_and_draws_only_at_its_end() {
    let mut bench = Bench::new(8);
    bench.submit(request(0..4, 5));
    bench.submit(request(1..201, 1));
    let steps = bench.run();
    assert_eq!(chunks(&steps[0]), [(0, 4), (0, 92)]);
    assert_eq!(chunks(&steps[1]), [(4, 1), (92, 95)]);
    assert_eq!(steps.iter().map(|step| step.outputs.len()).collect::<Vec<_>>(), [1, 1, 2, 1, 1]);
    let buckets: Vec<_> = steps.iter().map(|step| bench.model.capacity().buckets[step.bucket]).collect();
    assert_eq!(buckets[1..4], [Bucket::mixed(96, 8), Bucket::mixed(16, 8), Bucket::decode(2)]);
}

#[test]
fn the_host_runs_one_step_ahead_but_never_past_the_limit() {
    let mut bench = Bench::new(8);
    bench.submit(request(0..4, 2));
    bench.launch().unwrap();
    assert_eq!(bench.launch().unwrap().tokens, [Token::Sampled { output: 0 }]);
    bench.commit();
    assert!(bench.launch().is_none());
}

#[test]
fn a_sequence_with_penalties_sits_out_while_the_others_run_ahead() {
    let mut bench = Bench::new(8);
    bench.submit(Request {
        penalties: Penalties { frequency: 1.0, ..Penalties::default() },
        ..request(0..3, 9)
    });
    bench.submit(request(0..4, 9));
    bench.launch().unwrap();
    assert_eq!(chunks(&bench.launch().unwrap()), [(4, 1)]);
    bench.commit();
    assert_eq!(chunks(&bench.launch().unwrap()), [(3, 1), (5, 1)]);
}

#[test]
fn edits_combine_biases_penalties_and_bans_with_each_token_once() {
    let mut bench = Bench::new(8);
    bench.submit(Request {
        penalties: Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 },
        logit_bias: vec![(7, 3.0)],
        // The mock draws the first token that is allowed.
        allowed_tokens: Some(vec![7]),
        stop_tokens: vec![1],
        min_tokens: 2,
        bad_words: vec![vec![7, 7, 9]],
        ..request([1], 3)
    });
    let edits = |step: &Step| step.edits.iter().map(|edit| (edit.token, edit.penalty, edit.bias)).collect();
    let steps: Vec<Vec<_>> = bench.run().iter().map(edits).collect();
    let ban = |token| (token, 1.0, f32::NEG_INFINITY);
    assert_eq!(steps[0], [(7, 1.0, 3.0), ban(1)]);
    assert_eq!(steps[1], [(7, 2.0, 2.25), ban(1)]);
    assert_eq!(steps[2], [(7, 2.0, 2.0), (1, 2.0, 0.0), ban(9)]);
}

#[test]
fn draws_depend_on_the_seed_and_the_position_alone() {
    let keys = |seed, crowded: bool| {
        let mut bench = Bench::new(8);
        bench.submit(Request { draw: Draw { key: seed, ..Draw::default() }, ..request(0..4, 3) });
        if crowded {
            bench.submit(request(0..50, 3));
        }
        bench.run().iter().map(|step| step.outputs[0].draw.key).collect::<Vec<_>>()
    };
    assert_eq!(keys(0, false), keys(0, true));
    assert!(keys(0, false).iter().all(|key| !keys(1, false).contains(key)));
    assert_ne!(keys(0, false)[0], keys(0, false)[1]);
}

#[test]
fn the_cache_matches_whole_prefixes_and_leaves_the_last_token_to_compute() {
    let mut bench = Bench::new(32);
    assert_eq!(bench.cached_tokens(request(0..128, 1)), 0);
    assert_eq!(bench.cached_tokens(request(0..129, 1)), 128);
    assert_eq!(bench.cached_tokens(request(0..128, 1)), 64);
    assert_eq!(bench.cached_tokens(request(64..129, 1)), 0, "the same page after another history");
    assert_eq!(bench.cached_tokens(Request { cache_salt: Some("a".into()), ..request(0..129, 1) }), 0);
    assert_eq!(bench.cached_tokens(Request { prompt_logprobs: Some(0), ..request(0..129, 1) }), 0);
}

#[test]
fn the_last_token_drawn_is_not_in_the_cache() {
    for (drawn, cached) in [(4, 0), (5, 64)] {
        let (mut bench, first) = (Bench::new(8), request(0..60, drawn));
        let next_turn = (0..60).chain(mock::expected(&first).0).chain([1]);
        bench.cached_tokens(first);
        assert_eq!(bench.cached_tokens(request(next_turn, 1)), cached);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    let mut bench = Bench::new(8);
    bench.submit(request(0..70, 1));
    bench.submit(request(0..70, 1));
    bench.submit(request(5..10, 1));
    assert_eq!(bench.run().iter().map(chunks).collect::<Vec<_>>(), [vec![(0, 70), (0, 5)], vec![(64, 6)]]);
}

#[test]
fn pages_are_taken_as_needed_and_the_youngest_gives_way() {
    let mut bench = Bench::new(2);
    bench.submit(request(0..40, 80));
    bench.submit(request(1..41, 80));
    bench.submit(request(2..4, 1));
    let steps = bench.run();
    assert_eq!(chunks(&steps[24]), [(63, 1), (63, 1)]);
    assert_eq!(chunks(&steps[25]), [(64, 1)]);
    assert_eq!(bench.scheduler.load().preemptions, 1);
}

#[test]
fn the_lowest_priority_goes_first() {
    let mut bench = Bench::new(1);
    bench.submit(request(0..3, 1));
    bench.submit(Request { priority: -1, ..request(0..5, 1) });
    assert_eq!(bench.run().iter().map(chunks).collect::<Vec<_>>(), [[(0, 5)], [(0, 3)]]);
}

#[test]
fn logits_that_are_not_finite_fail_their_request_alone() {
    let mut bench = Bench::new(8);
    let broken = bench.submit(request(0..3, 5));
    bench.submit(request(0..4, 5));
    bench.launch().unwrap();
    let mut samples = bench.model.finish().unwrap();
    samples[0] = Sample { token: None, logprobs: None };
    bench.scheduler.commit(samples, &[]);
    let ended: Vec<_> = bench.scheduler.events().filter(|(_, event)| event.is_last()).collect();
    assert!(matches!(ended[..], [(id, Event::Failed(_))] if id == broken));
    assert_eq!(bench.run().len(), 4);
}

#[test]
fn what_could_never_run_is_refused() {
    let refusal = |request| Sequence::new(request, 0, &mock::capacity(2)).err();
    assert_eq!(refusal(request(0..100, 29)), None);
    assert_eq!(refusal(request(0..100, 30)), Some(InvalidRequest::TooLong { needed: 129, context: 128 }));
    assert!(matches!(refusal(request(0..9, usize::MAX)), Some(InvalidRequest::TooLong { .. })));
    assert_eq!(refusal(request(0..0, 1)), Some(InvalidRequest::EmptyPrompt));
    assert_eq!(
        refusal(Request { logit_bias: vec![(100, 1.0)], ..request(0..1, 1) }),
        Some(InvalidRequest::UnknownToken { field: "logit_bias", token: 100, vocabulary: 100 })
    );
}

#[test]
fn a_burst_that_overfills_the_pool_is_admitted_so_that_nothing_is_preempted() {
    let mut bench = Bench::new(56);
    for first in 0..20 {
        bench.submit(request(first..first + 400, 100));
    }
    // Eight prompts would fit, but only seven whole sequences do.
    assert_eq!(bench.run().iter().map(|step| step.chunks.len()).max(), Some(7));
    assert_eq!(bench.scheduler.load().preemptions, 0);
}
