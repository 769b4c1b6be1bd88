//! Flags whose values are the names that the API uses.

use serde::de::{DeserializeOwned, IntoDeserializer, value};

/// The error lists the names.
pub fn by_name<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.trim().to_lowercase().into_deserializer())
}
