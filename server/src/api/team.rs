//! The client's calls on volumes, secrets, projects, keys, events and webhooks.

use std::io::Read;

use axum::body::Body;
use forkling_engine::{
    EventInfo, EventOptions, KeyInfo, KeyOptions, NewKey, Project, ProjectInfo, Quota, ReportOptions,
    ReportRow, Result, SecretInfo, SecretOptions, VolumeInfo, VolumeOptions, WebhookInfo, WebhookOptions,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::client::{Client, decode, query_of};
use super::types::{NewProject, Resize, VolumeFile};

const WEBHOOKS: &str = "/events/webhooks";

fn item(collection: &str, reference: &str) -> String {
    format!("{collection}/{}", utf8_percent_encode(reference, NON_ALPHANUMERIC))
}

fn content(volume: &str, route: &str, path: &str, more: &str) -> String {
    let path = utf8_percent_encode(path, NON_ALPHANUMERIC);
    format!("{}/{route}?path={path}{more}", item("/volumecontent", volume))
}

impl Client {
    /// Makes an empty volume.
    pub fn create_volume(&self, options: &VolumeOptions) -> Result<VolumeInfo> {
        self.call_with("POST", "/volumes", options)
    }

    /// Every volume, by name.
    pub fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        self.call("GET", "/volumes")
    }

    /// Changes the most that a volume may hold.
    pub fn resize_volume(&self, volume: &str, size_bytes: u64) -> Result<VolumeInfo> {
        self.call_with("PATCH", &item("/volumes", volume), &Resize { size_bytes })
    }

    /// Deletes a volume and its files. Without `force`, it refuses one that a sandbox mounts.
    pub fn remove_volume(&self, volume: &str, force: bool) -> Result<()> {
        self.call("DELETE", &format!("{}?force={force}", item("/volumes", volume)))
    }

    /// Describes a file or a folder in a volume.
    pub fn volume_file(&self, volume: &str, path: &str) -> Result<VolumeFile> {
        self.at_root().call("GET", &content(volume, "path", path, ""))
    }

    /// What is in a folder of a volume.
    pub fn volume_folder(&self, volume: &str, path: &str) -> Result<Vec<VolumeFile>> {
        self.at_root().call("GET", &content(volume, "dir", path, ""))
    }

    /// Makes a folder in a volume, and those above it, unless they are there.
    pub fn make_volume_folder(&self, volume: &str, path: &str) -> Result<VolumeFile> {
        self.at_root().call("POST", &content(volume, "dir", path, "&force=true"))
    }

    /// The contents of a file in a volume.
    pub fn read_volume_file(&self, volume: &str, path: &str) -> Result<impl Read + use<>> {
        self.at_root().send("GET", &content(volume, "file", path, ""), Body::empty())
    }

    /// Makes or replaces a file in a volume, all at once.
    pub fn write_volume_file(
        &self,
        volume: &str,
        path: &str,
        mode: u32,
        source: impl Read,
    ) -> Result<VolumeFile> {
        decode(&self.at_root().send_all(
            "PUT",
            &content(volume, "file", path, &format!("&force=true&mode={mode}")),
            "the file",
            source,
        )?)
    }

    /// Makes a secret, or gives it its next value.
    pub fn set_secret(&self, name: &str, options: &SecretOptions) -> Result<SecretInfo> {
        self.call_with("PUT", &item("/secrets", name), options)
    }

    /// Every secret, by name.
    pub fn secrets(&self) -> Result<Vec<SecretInfo>> {
        self.call("GET", "/secrets")
    }

    /// The secret with this name or id.
    pub fn secret(&self, secret: &str) -> Result<SecretInfo> {
        self.call("GET", &item("/secrets", secret))
    }

    /// Deletes a secret.
    pub fn remove_secret(&self, secret: &str) -> Result<()> {
        self.call("DELETE", &item("/secrets", secret))
    }

    /// Every project.
    pub fn projects(&self) -> Result<Vec<ProjectInfo>> {
        self.call("GET", "/projects")
    }

    /// The project that this client acts in.
    pub fn project_info(&self) -> Result<ProjectInfo> {
        self.call("GET", "/project")
    }

    /// Makes an empty project.
    pub fn create_project(&self, name: &Project, quota: Quota) -> Result<ProjectInfo> {
        self.call_with("POST", "/projects", &NewProject { name: name.to_string(), quota })
    }

    /// Replaces a project's quota.
    pub fn set_quota(&self, project: &Project, quota: Quota) -> Result<ProjectInfo> {
        self.call_with("PUT", &format!("/projects/{project}/quota"), &quota)
    }

    /// Removes a project that has no sandboxes, checkpoints, templates or volumes.
    pub fn remove_project(&self, project: &Project) -> Result<()> {
        self.call("DELETE", &format!("/projects/{project}"))
    }

    /// Makes a key.
    pub fn create_key(&self, options: &KeyOptions) -> Result<NewKey> {
        self.call_with("POST", "/keys", options)
    }

    /// The project's keys, oldest first.
    pub fn keys(&self) -> Result<Vec<KeyInfo>> {
        self.call("GET", "/keys")
    }

    /// Revokes the key with this name or id.
    pub fn revoke_key(&self, key: &str) -> Result<()> {
        self.call("DELETE", &item("/keys", key))
    }

    /// What the project has used and holds.
    pub fn report(&self, options: &ReportOptions) -> Result<Vec<ReportRow>> {
        self.call("GET", &format!("/usage?{}", query_of(options)))
    }

    /// The project's events, oldest first.
    pub fn events(&self, options: &EventOptions) -> Result<Vec<EventInfo>> {
        self.call("GET", &format!("/events?{}", query_of(options)))
    }

    /// Has the project's later events posted to an address.
    pub fn create_webhook(&self, options: &WebhookOptions) -> Result<WebhookInfo> {
        self.at_root().call_with("POST", WEBHOOKS, options)
    }

    /// Every webhook, oldest first.
    pub fn webhooks(&self) -> Result<Vec<WebhookInfo>> {
        self.at_root().call("GET", WEBHOOKS)
    }

    /// Removes a webhook.
    pub fn remove_webhook(&self, id: &str) -> Result<()> {
        self.at_root().call("DELETE", &item(WEBHOOKS, id))
    }
}
