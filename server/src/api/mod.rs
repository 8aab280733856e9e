//! The OpenAI API's requests and replies, apart from their transport.

mod body;
mod chat;
mod completions;
mod logprobs;
mod reply;
mod structured;
pub(crate) mod tokenize;
mod tools;

use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;

use self::body::Body;
pub use self::reply::Reply;
use crate::error::{Error, ErrorKind, Result, require};
use crate::limits::LABEL_BYTES;
use crate::{SamplingParams, Service};

/// The routes that generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
}

impl Service {
    /// Checks and queues a request's JSON. It tokenizes and compiles grammars on the caller's thread.
    pub fn respond(self: &Arc<Self>, route: Route, json: &[u8]) -> Result<Reply> {
        let arrived = Instant::now();
        let body = Body::parse(json)?;
        self.check_model(&body)?;
        body.refuse_unsupported()?;
        let options: ReplyOptions = body.read()?;
        let mut params: SamplingParams = body.read()?;
        params.format = body.read::<structured::Fields>()?.into_format()?;
        options.check(&params)?;
        match route {
            Route::Completions => completions::start(self, &body, params, options, arrived),
            Route::Chat => chat::start(self, &body, params, options, arrived),
        }
    }

    fn check_model(&self, body: &Body) -> Result<()> {
        #[derive(Deserialize)]
        struct Fields {
            model: Option<String>,
        }
        let Some(model) = body.read::<Fields>()?.model else { return Ok(()) };
        if model.is_empty() || self.options.served_model_name.contains(&model) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::NotFound, format!("The model `{model:.200}` does not exist."))
            .about("model"))
    }
}

/// The fields that shape a reply on either route.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ReplyOptions {
    stream: bool,
    stream_options: Option<StreamOptions>,
    return_token_ids: bool,
    request_id: Option<String>,
    best_of: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

impl ReplyOptions {
    fn check(&self, params: &SamplingParams) -> Result<()> {
        require!(self.stream || self.stream_options.is_none(), "stream_options", "needs stream to be true");
        require!(!self.stream || params.prompt_logprobs.is_none(), "prompt_logprobs", "cannot be streamed");
        let n = params.n.unwrap_or(1);
        require!(
            self.best_of.is_none_or(|best_of| best_of == n),
            "best_of",
            "is supported only when it equals n"
        );
        let id_bytes = self.request_id.as_ref().map_or(0, String::len);
        require!(id_bytes <= LABEL_BYTES, "request_id", "may be at most {LABEL_BYTES} bytes long");
        Ok(())
    }
}

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
