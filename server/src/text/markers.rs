//! Finds markers, such as stop strings and tags, in text that arrives in pieces.

use std::mem;

/// Holds back any text that may turn out to begin a marker.
#[derive(Default)]
pub struct MarkerScanner {
    held: String,
}

impl MarkerScanner {
    /// Returns the text that is now known to precede every marker, and the marker that follows it, if any does.
    /// The scanner then holds what came after that marker, until [`Self::take_held`].
    pub fn push<'m>(&mut self, text: &str, markers: &'m [impl AsRef<str>]) -> (String, Option<&'m str>) {
        // What was held has no whole marker, so one can only end in the new text.
        let ends = self.held.len() + 1..=self.held.len() + text.len();
        self.held.push_str(text);
        let markers = markers.iter().map(AsRef::as_ref);
        let start_of = |marker: &str| {
            ends.clone().find_map(|end| Some(self.held.get(..end)?.strip_suffix(marker)?.len()))
        };
        let found = markers.clone().filter_map(|marker| Some((start_of(marker)?, marker))).min();
        let (end, marker) = match found {
            Some((start, marker)) => (start, Some(marker)),
            None => {
                let mut starts = self.held.char_indices().map(|(start, _)| start);
                let partial =
                    starts.find(|&start| markers.clone().any(|it| it.starts_with(&self.held[start..])));
                (partial.unwrap_or(self.held.len()), None)
            }
        };
        let rest = self.held.split_off(end + marker.map_or(0, str::len));
        self.held.truncate(end);
        (mem::replace(&mut self.held, rest), marker)
    }

    pub fn take_held(&mut self) -> String {
        mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_may_span_pieces_and_start_inside_one() {
        let mut scanner = MarkerScanner::default();
        assert_eq!(scanner.push("one é", &["é!?"]), ("one ".into(), None));
        assert_eq!(scanner.push("!", &["é!?"]), (String::new(), None));
        assert_eq!(scanner.push("? two", &["é!?"]), (String::new(), Some("é!?")));
        assert_eq!(scanner.take_held(), " two");
    }

    #[test]
    fn a_false_start_is_released() {
        let mut scanner = MarkerScanner::default();
        assert_eq!(scanner.push("aa", &["aab"]).0, "");
        assert_eq!(scanner.push("a", &["aab"]).0, "a");
        assert_eq!(scanner.push("c", &["aab"]).0, "aac");
    }

    #[test]
    fn any_text_in_any_pieces_is_cut_at_the_first_marker_that_a_piece_completes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut word =
            |most| -> String { (0..rng.usize(1..most)).map(|_| ['a', 'é'][rng.usize(..2)]).collect() };
        for _ in 0..2000 {
            let markers = [word(9), word(9)];
            let (mut scanner, mut whole, mut released) =
                (MarkerScanner::default(), String::new(), String::new());
            loop {
                let piece = word(4);
                let (text, marker) = scanner.push(&piece, &markers);
                (whole, released) = (whole + &piece, released + &text);
                let first = markers.iter().filter_map(|it| Some((whole.find(it)?, it.as_str()))).min();
                assert_eq!(marker.map(|marker| (released.len(), marker)), first, "{whole} {markers:?}");
                if let Some(marker) = marker {
                    assert_eq!(released + marker + &scanner.take_held(), whole);
                    break;
                }
            }
        }
    }

    #[test]
    fn the_earliest_match_wins() {
        assert_eq!(MarkerScanner::default().push("abcd", &["cd", "bc"]), ("a".into(), Some("bc")));
    }
}
