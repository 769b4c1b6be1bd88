//! Named, versioned pieces of saved machine state.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// One component's saved state. The name and version can be read without decoding the data.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Section {
    /// The component that it belongs to, such as `serial` or `vcpu0`.
    pub name: String,
    /// The version of that component's format.
    pub version: u32,
    /// The state, encoded with postcard.
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

impl Section {
    /// Encodes `state` with postcard.
    ///
    /// # Panics
    /// If `state` holds a sequence of unknown length, which no derived `Serialize` does.
    pub fn encode(name: &str, version: u32, state: &impl Serialize) -> Self {
        let data = postcard::to_stdvec(state).expect("saved types are plain data");
        Self { name: name.to_owned(), version, data }
    }
}

/// The sections of a saved machine that nobody has claimed yet.
#[derive(Debug)]
pub struct Sections(Vec<Section>);

impl Sections {
    /// Starts with every section unclaimed.
    pub fn new(sections: Vec<Section>) -> Self {
        Self(sections)
    }

    /// Removes and decodes the section `name`, which must have exactly this version.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str, version: u32) -> Result<T> {
        let index = self.0.iter().position(|section| section.name == name);
        let section = self.0.remove(index.ok_or_else(|| Error::MissingSection(name.to_owned()))?);
        if section.version != version {
            let found = section.version;
            return Err(Error::SectionVersion { name: section.name, found, supported: version });
        }
        match postcard::take_from_bytes(&section.data) {
            Ok((state, [])) => Ok(state),
            Ok((_, rest)) => Err(Error::invalid(name, format!("{} bytes are left over", rest.len()))),
            Err(error) => Err(Error::invalid(name, error)),
        }
    }

    /// Hands the unclaimed sections to the next component.
    pub fn into_rest(self) -> Vec<Section> {
        self.0
    }

    /// Fails if a section is unclaimed, since ignoring it would silently lose state.
    pub fn finish(self) -> Result<()> {
        self.0.into_iter().next().map_or(Ok(()), |section| Err(Error::UnexpectedSection(section.name)))
    }
}
