//! Keeps the values of a sandbox's variables, which are often secrets, out of the control API's answers.

use std::sync::Arc;

use forkling_engine::{CheckpointInfo, Error, ErrorKind, SandboxInfo, Settings};

const HIDDEN: &str = "<hidden>";

/// An answer that has settings. Only its own copy of them is changed.
pub(super) trait HideValues {
    fn hide_values(self) -> Self;
}

impl HideValues for Arc<Settings> {
    fn hide_values(mut self) -> Self {
        if !self.env.is_empty() {
            Arc::make_mut(&mut self).env.values_mut().for_each(|value| HIDDEN.clone_into(value));
        }
        self
    }
}

impl HideValues for CheckpointInfo {
    fn hide_values(mut self) -> Self {
        self.settings = self.settings.hide_values();
        self
    }
}

impl HideValues for SandboxInfo {
    fn hide_values(mut self) -> Self {
        self.settings = self.settings.hide_values();
        self.other_side = self.other_side.map(|checkpoint| Box::new((*checkpoint).hide_values()));
        self
    }
}

impl<T: HideValues> HideValues for Vec<T> {
    fn hide_values(self) -> Self {
        self.into_iter().map(T::hide_values).collect()
    }
}

/// Settings that were copied from an answer would store the placeholder as the value.
pub(super) fn refuse_hidden_values(settings: &Settings) -> Result<(), Error> {
    match settings.env.iter().find(|(_, value)| *value == HIDDEN) {
        Some((name, _)) => Err(Error::new(
            ErrorKind::Invalid,
            format!("the variable {name} is {HIDDEN:?}, as answers show it; send its real value"),
        )),
        None => Ok(()),
    }
}
