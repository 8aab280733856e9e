//! The forms that a prompt can take.

use crate::Conversation;

#[derive(Clone, Debug)]
pub enum Prompt {
    /// The tokenizer adds its special tokens.
    Text(String),
    /// These reach the model untouched.
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl From<Conversation> for Prompt {
    fn from(conversation: Conversation) -> Self {
        Self::Chat(conversation)
    }
}
