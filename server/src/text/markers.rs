//! Finds markers, such as stop strings and tags, in text that arrives in pieces.

use std::mem;

/// Holds back any text that may turn out to begin a marker.
#[derive(Default)]
pub struct MarkerScanner {
    held: String,
}

impl MarkerScanner {
    /// Returns the text that is now known to precede every marker, and the marker that follows it, if any does.
    /// The scanner then holds what came after that marker.
    pub fn push<'m>(&mut self, text: &str, markers: &'m [impl AsRef<str>]) -> (String, Option<&'m str>) {
        self.held.push_str(text);
        let markers = markers.iter().map(AsRef::as_ref);
        let found = markers.clone().filter_map(|marker| Some((self.held.find(marker)?, marker))).min();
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
    fn the_earliest_match_wins() {
        assert_eq!(MarkerScanner::default().push("abcd", &["cd", "bc"]), ("a".into(), Some("bc")));
    }
}
