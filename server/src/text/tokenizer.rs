//! A `tokenizer.json`, and the bytes that each of its tokens stands for.

use std::borrow::Cow;
use std::sync::OnceLock;

use anyhow::anyhow;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::error::{Error, ErrorKind, Result};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Filled on demand, which keeps start-up short.
    pieces: Vec<OnceLock<Piece>>,
}

/// What a token adds to a text that has already begun.
#[derive(Default)]
struct Piece {
    /// May start or end inside a character.
    bytes: Box<[u8]>,
    special: bool,
}

impl Tokenizer {
    pub fn parse(json: &str) -> anyhow::Result<Self> {
        let inner = tokenizers::from_str(json).map_err(|error| anyhow!("{error}"))?;
        let ids = inner.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        Ok(Self { inner, pieces: (0..ids).map(|_| OnceLock::new()).collect() })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        // A file's own padding and truncation are for training, and would silently change a prompt.
        let options = EncodeOptions::default().without_padding().without_truncation();
        let encodings = self.inner.encode(text, &options.with_add_special_tokens(add_special_tokens)).wait();
        let encodings =
            encodings.map_err(|error| Error::new(ErrorKind::Invalid, format!("cannot tokenize: {error}")))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// A whole text, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, &DecodeOptions::keep_specials()).unwrap_or_default()
    }

    pub fn id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
    }

    /// How the vocabulary spells a token.
    pub fn name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// A model may have more ids than its tokenizer. Those stand for nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.piece(id).map_or(&[], |piece| &piece.bytes)
    }

    pub fn text(&self, id: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(id))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.piece(id).is_some_and(|piece| piece.special)
    }

    fn piece(&self, id: u32) -> Option<&Piece> {
        Some(self.pieces.get(id as usize)?.get_or_init(|| self.find_piece(id).unwrap_or_default()))
    }

    fn find_piece(&self, id: u32) -> Option<Piece> {
        // Decoders treat a text's first token differently, so this reads the token from second place.
        let (once, twice) = (self.decode(&[id]), self.decode(&[id, id]));
        let text = twice.strip_prefix(&once).unwrap_or(&once);
        let is_fragment = text.contains(char::REPLACEMENT_CHARACTER);
        let raw = if is_fragment { raw_bytes(&self.name(id)?) } else { None };
        Some(Piece {
            bytes: raw.unwrap_or_else(|| text.into()).into(),
            special: self.inner.decode_tokens(&[id], &DecodeOptions::default()).is_empty()
                && !once.is_empty(),
        })
    }
}

/// Reads a token's name as SentencePiece's `<0xE2>`, or else in the byte-level alphabet.
fn raw_bytes(name: &str) -> Option<Vec<u8>> {
    if let Some(hex) = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(hex, 16).ok()?]);
    }
    // Printable bytes stand for themselves, and the others take the code points from 256 up, in order.
    let unprintable = || (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    name.chars()
        .map(|letter| u8::try_from(letter).ok().or_else(|| unprintable().nth(letter as usize - 256)))
        .collect()
}
