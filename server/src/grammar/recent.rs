//! Keeps the few values that were asked for last.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;

pub struct Recent<K, V> {
    /// The latest first.
    entries: Mutex<VecDeque<(K, V)>>,
    capacity: usize,
}

impl<K: PartialEq, V: Clone> Recent<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: Mutex::default(), capacity }
    }

    /// Nobody waits for another's `make`, so two callers may make the same value.
    pub fn get_or_make(&self, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<V> {
        let lock = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = lock().iter().find(|(known, _)| *known == key).map(|(_, value)| value.clone());
        let value = kept.map_or_else(|| make(&key), Ok)?;
        let mut entries = lock();
        entries.retain(|(known, _)| *known != key);
        entries.push_front((key, value.clone()));
        entries.truncate(self.capacity);
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_is_made_again() {
        let (recent, mut made) = (Recent::new(2), String::new());
        for key in "abacab".chars() {
            let make = |&key: &char| {
                made.push(key);
                Ok(key)
            };
            assert_eq!(recent.get_or_make(key, make).unwrap(), key);
        }
        assert_eq!(made, "abcb");
    }
}
