//! `/tokenize`, `/detokenize` and `/tokenizer_info`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Body;
use crate::error::{Result, require};
use crate::{Conversation, Service};

#[derive(Serialize)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<Option<String>>>,
}

pub fn tokenize(service: &Service, json: &[u8]) -> Result<Tokenized> {
    #[derive(Deserialize)]
    struct Text {
        prompt: String,
        add_special_tokens: Option<bool>,
    }
    #[derive(Deserialize)]
    struct Options {
        #[serde(default)]
        return_token_strs: bool,
    }

    let body = Body::parse(json)?;
    service.check_model(&body)?;
    let tokenizer = &service.text.tokenizer;
    let tokens = if body.raw("messages").is_some() {
        let conversation: Conversation = body.read()?;
        tokenizer.encode(&conversation.render(&service.text)?, conversation.add_special_tokens)?
    } else {
        let Text { prompt, add_special_tokens } = body.read()?;
        tokenizer.encode(&prompt, add_special_tokens.unwrap_or(true))?
    };
    let Options { return_token_strs } = body.read()?;
    let token_strs = return_token_strs.then(|| tokens.iter().map(|&id| tokenizer.name(id)).collect());
    Ok(Tokenized { count: tokens.len(), max_model_len: service.context(), tokens, token_strs })
}

pub fn detokenize(service: &Service, json: &[u8]) -> Result<Value> {
    #[derive(Deserialize)]
    struct Fields {
        tokens: Vec<u32>,
    }

    let body = Body::parse(json)?;
    service.check_model(&body)?;
    let Fields { tokens } = body.read()?;
    let vocabulary = service.engine.capacity().vocabulary;
    require!(tokens.iter().all(|&id| (id as usize) < vocabulary), "tokens", "must all be below {vocabulary}");
    Ok(json!({"prompt": service.text.tokenizer.decode(&tokens)}))
}

pub fn info(service: &Service) -> Value {
    let mut info = service.text.special_tokens.clone();
    info.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    info.insert(
        "chat_template".into(),
        service.text.template.as_ref().map(|template| template.source()).into(),
    );
    info.into()
}
