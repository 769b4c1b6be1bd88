//! Keeps the values of a sandbox's variables and header rules, which are often secrets, out of the control API's answers.

use std::sync::Arc;

use forkling_engine::{CheckpointInfo, Error, ErrorKind, SandboxInfo, Settings};

const HIDDEN: &str = "<hidden>";

/// An answer that has settings. Only its own copy of them is changed.
pub(super) trait HideValues {
    fn hide_values(self) -> Self;
}

fn hide(settings: &mut Arc<Settings>) {
    if !settings.env.is_empty() || !settings.traffic.headers.is_empty() {
        let Settings { env, traffic, .. } = Arc::make_mut(settings);
        let all = traffic.headers.values_mut().chain([env]);
        all.flat_map(|values| values.values_mut()).for_each(|value| HIDDEN.clone_into(value));
    }
}

impl HideValues for CheckpointInfo {
    fn hide_values(mut self) -> Self {
        hide(&mut self.settings);
        self
    }
}

impl HideValues for SandboxInfo {
    fn hide_values(mut self) -> Self {
        hide(&mut self.settings);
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
    let mut all = settings.traffic.headers.values().chain([&settings.env]).flatten();
    let Some((name, _)) = all.find(|(_, value)| *value == HIDDEN) else { return Ok(()) };
    let message = format!("the value of {name} is {HIDDEN:?}, as answers show it; send its real value");
    Err(Error::new(ErrorKind::Invalid, message))
}
