//! The calls on secrets. None of them gives a value back.

use super::Engine;
use crate::{Result, SecretInfo, SecretOptions};

impl Engine {
    /// Stores a new secret. A sandbox may use it once one of its variables holds [`SecretInfo::placeholder`].
    pub fn create_secret(&self, name: &str, options: SecretOptions) -> Result<SecretInfo> {
        let _actor = self.act();
        self.sandboxes.team.secrets.create(&self.project, name, options)
    }

    /// Gives a secret its next value, which running sandboxes send from their next request on.
    pub fn update_secret(&self, reference: &str, options: SecretOptions) -> Result<SecretInfo> {
        let _actor = self.act();
        self.sandboxes.team.secrets.update(&self.project, reference, options)
    }

    /// Every secret, by name.
    pub fn secrets(&self) -> Vec<SecretInfo> {
        self.sandboxes.team.secrets.list(&self.project)
    }

    /// The secret with this name or id.
    pub fn secret(&self, reference: &str) -> Result<SecretInfo> {
        self.sandboxes.team.secrets.find(&self.project, reference)
    }

    /// Deletes a secret. Its placeholder then stays as it is in requests.
    pub fn remove_secret(&self, reference: &str) -> Result<()> {
        let _actor = self.act();
        self.sandboxes.team.secrets.remove(&self.project, reference)
    }
}
