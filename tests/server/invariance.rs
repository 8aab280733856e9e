//! In f32, how a request is scheduled does not change its tokens.

use ingot::{Device, Llm, ModelOptions, Precision, SamplingParams, ServiceOptions};

use crate::harness::MODEL;

const PAGE_BYTES: usize = 128 << 10;

fn load(pages: usize, step_tokens: usize) -> Llm {
    let mut options = ModelOptions::new(MODEL);
    options.device = Device::Cpu;
    options.kv_cache_memory_bytes = Some(pages * PAGE_BYTES);
    options.compile.dtype = Precision::Float32;
    options.compile.max_num_batched_tokens = Some(step_tokens);
    options.compile.max_num_seqs = Some(8);
    Llm::with_options(&options, ServiceOptions::default()).unwrap()
}

fn counted(llm: &Llm, counter: &str) -> bool {
    llm.metrics().to_text().lines().any(|line| line.starts_with(counter) && !line.ends_with(" 0"))
}

#[test]
fn alone_batched_chunked_preempted_or_cached_the_tokens_are_the_same() {
    let mut rng = fastrand::Rng::with_seed(5);
    let prompts =
        [3, 63, 64, 65, 130, 200].map(|length| (0..length).map(|_| rng.u32(3..320)).collect::<Vec<_>>());
    let greedy = SamplingParams {
        max_tokens: Some(70),
        temperature: Some(0.0),
        ignore_eos: true,
        ..Default::default()
    };
    let sampled = SamplingParams {
        temperature: Some(0.9),
        seed: Some(0),
        frequency_penalty: Some(0.5),
        ..greedy.clone()
    };

    for params in [greedy, sampled] {
        let run = |llm: &Llm, prompts: &[Vec<u32>]| {
            llm.generate(prompts.to_vec(), &params)
                .unwrap()
                .into_iter()
                .map(|it| it.tokens)
                .collect::<Vec<_>>()
        };
        let roomy = load(64, 512);
        let alone: Vec<_> = prompts.chunks(1).flat_map(|prompt| run(&roomy, prompt)).collect();
        assert!(!counted(&roomy, "vllm:prefix_cache_hits_total"));
        assert_eq!(run(&roomy, &prompts), alone, "cached");
        assert!(counted(&roomy, "vllm:prefix_cache_hits_total"));

        assert_eq!(run(&load(64, 512), &prompts), alone, "batched");
        assert_eq!(run(&load(64, 16), &prompts), alone, "chunked");

        let cramped = load(5, 512);
        assert_eq!(run(&cramped, &prompts), alone, "preempted");
        assert!(counted(&cramped, "vllm:num_preemptions_total"));
    }
}

#[test]
fn the_library_reports_how_full_the_steps_were() {
    let llm = load(8, 16);
    let params = SamplingParams { max_tokens: Some(3), ignore_eos: true, ..Default::default() };
    llm.generate([vec![5; 31]], &params).unwrap();
    let report = llm.metrics().step_tokens();
    // The prompt takes two steps of 16, and each later token a step of the smallest size.
    assert_eq!(report.steps, [(8, 2), (16, 2)]);
    assert_eq!((report.tokens, report.padded_tokens), (33, 1 + 2 * 7));
}

/// Each token is the one that a fresh run of all before it gives, whether that is short or long for LongRoPE.
#[test]
fn a_sequence_that_becomes_long_is_computed_again_and_shares_no_short_pages() {
    let load = |speculation: Option<&str>, no_enable_prefix_caching| {
        let mut options =
            ModelOptions { device: Device::Cpu, ..ModelOptions::new("tests/fixtures/tiny-phi3") };
        options.compile.dtype = Precision::Float32;
        options.speculative_config = speculation.map(|config| config.parse().unwrap());
        Llm::with_options(&options, ServiceOptions { no_enable_prefix_caching, ..Default::default() })
            .unwrap()
    };
    let continued = |llm: &Llm, prompt: &[u32], count| {
        let params = SamplingParams {
            max_tokens: Some(count),
            temperature: Some(0.0),
            ignore_eos: true,
            ..Default::default()
        };
        [prompt, &llm.generate([prompt.to_vec()], &params).unwrap()[0].tokens].concat()
    };
    let (prompt, fresh) = (Vec::from_iter(3..93), load(None, true));
    let expected = (0..30).fold(prompt.clone(), |tokens, _| continued(&fresh, &tokens, 1));
    for speculation in
        [None, Some(r#"{"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1}"#)]
    {
        let llm = load(speculation, false);
        assert_eq!([(); 2].map(|()| continued(&llm, &prompt, 30)), [(); 2].map(|()| expected.clone()));
    }
}
