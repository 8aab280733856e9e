//! Turns tokens' bytes into text as they arrive.

/// Holds back only a character that is still incomplete. Invalid bytes become U+FFFD.
#[derive(Default)]
pub struct Detokenizer {
    incomplete: Vec<u8>,
}

impl Detokenizer {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.incomplete.extend_from_slice(bytes);
        let tail = self.incomplete.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.incomplete.len() - if may_continue { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.incomplete[..end]).into_owned();
        self.incomplete.drain(..end);
        text
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.incomplete)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_character_waits_for_its_last_byte() {
        let mut detokenizer = Detokenizer::default();
        assert_eq!(detokenizer.push(b"a\xe2\x82"), "a");
        assert_eq!(detokenizer.push(b"\xac"), "€");
        assert_eq!(detokenizer.push(b"\xff"), "\u{fffd}");
    }

    #[test]
    fn any_bytes_in_any_pieces_read_as_they_would_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        let alphabet = "aé€😀".as_bytes();
        for _ in 0..2000 {
            let bytes: Vec<u8> =
                (0..rng.usize(..12)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let mut detokenizer = Detokenizer::default();
            let text: String = bytes.chunks(rng.usize(1..4)).map(|piece| detokenizer.push(piece)).collect();
            assert_eq!(text + &detokenizer.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
