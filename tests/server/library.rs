//! What only a caller of the library can do.

use std::thread;
use std::time::Duration;

use ingot::runtime::engine::MAX_UNREAD_UPDATES;
use ingot::{Device, Llm, ModelOptions, Prompt, SamplingParams, ServiceOptions};

/// A prompt that is not ready until its function returns.
struct Late<'a>(&'a dyn Fn());

impl From<Late<'_>> for Prompt {
    fn from(Late(wait): Late) -> Self {
        wait();
        vec![5].into()
    }
}

#[test]
fn a_long_completion_survives_while_a_later_prompt_is_prepared() {
    let model = ModelOptions { device: Device::Cpu, ..ModelOptions::new("tests/fixtures/tiny-phi3") };
    let (llm, tokens) =
        (Llm::with_options(&model, ServiceOptions::default()).unwrap(), MAX_UNREAD_UPDATES + 10);

    let until_the_first_has_ended = || {
        while llm.metrics().step_tokens().tokens < 2 || llm.metrics().unfinished() > 0 {
            thread::sleep(Duration::from_millis(10));
        }
    };
    let params = SamplingParams { max_tokens: Some(tokens), ignore_eos: true, ..Default::default() };
    let completions = llm.generate([Late(&|| ()), Late(&until_the_first_has_ended)], &params).unwrap();
    assert_eq!(Vec::from_iter(completions.iter().map(|it| it.tokens.len())), [tokens; 2]);
}
