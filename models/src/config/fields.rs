//! Typed access to a JSON object, with errors that name the key.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Fields(Map<String, Value>);

impl Fields {
    /// Fills in absent keys. A null is not absent: it often means something other than the default.
    pub fn with_defaults(mut self, defaults: &Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        Option::deserialize(value).with_context(|| format!("`{key}` cannot be {value}"))
    }

    /// The first of these keys that has a value.
    pub fn first<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("`{key}` needs a value"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn count(&self, key: &str, most: usize) -> Result<usize> {
        let count = self.require(key)?;
        ensure!((1..=most).contains(&count), "`{key}` is {count}, but must be from 1 to {most}");
        Ok(count)
    }

    /// [`Self::count`], or `otherwise` if the key is absent or null.
    pub fn count_or(&self, key: &str, most: usize, otherwise: usize) -> Result<usize> {
        self.get::<usize>(key)?.map_or(Ok(otherwise), |_| self.count(key, most))
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        let number: f32 = self.require(key)?;
        ensure!(number > 0.0 && number.is_finite(), "`{key}` is {number}, but must be positive and finite");
        Ok(number)
    }

    /// Refuses every value of this key but `supported`.
    pub fn only<T: DeserializeOwned + PartialEq + Into<Value>>(&self, key: &str, supported: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(value) if value != supported => {
                bail!("`{key}` is {}, but only {} is supported", value.into(), supported.into())
            }
            _ => Ok(()),
        }
    }
}
