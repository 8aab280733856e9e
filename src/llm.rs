//! A model as a library: prompts in, completions out.

use std::sync::Arc;
use std::thread;

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream};
use ingot_server::{Completion, Metrics, ModelText, Prompt, SamplingParams, Server, Service, ServiceOptions};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::source::text_folder;
use crate::timing::timed;
use crate::{ModelOptions, load};

/// A loaded model. Its methods block, so async code should use [`Llm::service`] instead.
///
/// ```no_run
/// use ingot::{Llm, SamplingParams};
///
/// let llm = Llm::new("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let params = SamplingParams { max_tokens: Some(32), temperature: Some(0.0), ..Default::default() };
/// for completion in llm.generate(["The capital of France is", "One, two,"], &params)? {
///     println!("{}", completion.text);
/// }
/// # anyhow::Ok(())
/// ```
pub struct Llm {
    service: Arc<Service>,
}

impl Llm {
    /// Loads a Hub id, a folder or an artifact, with the default options.
    pub fn new(model: &str) -> Result<Self> {
        Self::with_options(&ModelOptions::new(model), ServiceOptions::default())
    }

    pub fn with_options(model: &ModelOptions, options: ServiceOptions) -> Result<Self> {
        let folder = text_folder(&model.compile)?;
        let tokenizer_folder = match &options.tokenizer {
            Some(tokenizer) => text_folder(&model.compile.beside(tokenizer))?,
            None => folder.clone(),
        };
        let load_text =
            || timed("loaded the tokenizer", || ModelText::load(&folder, &tokenizer_folder, &options));
        let (loaded, text) = thread::scope(|scope| {
            let text = scope.spawn(load_text);
            (load(model), text.join().unwrap_or_else(|_| Err(anyhow!("the tokenizer could not be read"))))
        });
        let loaded = loaded?;
        Ok(Self { service: Service::start(&loaded.name, loaded.executor, text?, options)? })
    }

    /// Completes all the prompts as one batch, and returns `params.n` completions for each, in order.
    pub fn generate<P: Into<Prompt>>(
        &self,
        prompts: impl IntoIterator<Item = P>,
        params: &SamplingParams,
    ) -> Result<Vec<Completion>> {
        // Another thread reads the tokens, or the first prompts' would pile up while later ones are tokenized.
        let reader = runtime::Builder::new_multi_thread().worker_threads(1).build()?;
        let complete = async |prompt: P| {
            let mut generation = self.service.generate(prompt.into(), params.clone())?;
            anyhow::Ok(reader.spawn(async move { generation.finish().await }).await??)
        };
        // Half the queue keeps the batch full, and leaves room for other callers.
        let at_once = (self.service.seats() / 2 / params.n.unwrap_or(1).max(1)).max(1);
        let all = stream::iter(prompts).map(&complete).buffered(at_once).try_concat();
        let mut completions = reader.block_on(all)?;
        completions.iter_mut().enumerate().for_each(|(index, completion)| completion.index = index);
        Ok(completions)
    }

    /// Completes one prompt, and yields what each token adds. Dropping the iterator cancels the rest.
    pub fn stream(
        &self,
        prompt: Prompt,
        params: SamplingParams,
    ) -> Result<impl Iterator<Item = Result<Completion>> + use<>> {
        let waiter = runtime::Builder::new_current_thread().build()?;
        let mut generation = self.service.generate(prompt, params)?;
        Ok(std::iter::from_fn(move || waiter.block_on(generation.next()).map_err(Into::into).transpose()))
    }

    /// Answers requests until the process gets SIGINT or SIGTERM.
    pub fn serve(&self, server: Server) -> Result<()> {
        let runtime = Runtime::new()?;
        let result = runtime.block_on(async {
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let shutdown = async {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                }
            };
            server.run(self.service.clone(), shutdown).await
        });
        runtime.shutdown_background();
        result
    }

    pub fn metrics(&self) -> &Metrics {
        self.service.metrics()
    }

    pub fn service(&self) -> &Arc<Service> {
        &self.service
    }
}
