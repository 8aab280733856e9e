//! Typed access to a JSON object, with errors that name the key.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The keys of a config, or of an object within it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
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

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    /// Gives `key` the value of `own_key`, which is a family's own name for it.
    pub fn alias(&mut self, key: &str, own_key: &str) {
        self.set(key, self.0.get(own_key).cloned());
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

    /// [`Self::positive`], or `otherwise` if the key is absent or null.
    pub fn positive_or(&self, key: &str, otherwise: f32) -> Result<f32> {
        self.get::<f32>(key)?.map_or(Ok(otherwise), |_| self.positive(key))
    }

    /// Refuses every value of this key but null.
    pub fn refuse(&self, key: &str) -> Result<()> {
        self.get::<Value>(key)?.map_or(Ok(()), |value| bail!("`{key}` is {value}, which is not supported"))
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

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        fields.0.into()
    }
}
