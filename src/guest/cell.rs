//! Runs Python of Forkling's own in a sandbox.

use std::time::Duration;

use anyhow::{Result, bail};
use forkling_protocol::client::{self, Event};
use forkling_server::Client;

/// Returns what the code printed. An exception is an error.
pub fn printed_by(client: &Client, sandbox: &str, code: &str) -> Result<String> {
    printed_within(client, sandbox, code, None)
}

/// The same, but fails once the guest has been silent for `patience`.
pub fn printed_within(
    client: &Client,
    sandbox: &str,
    code: &str,
    patience: Option<Duration>,
) -> Result<String> {
    let mut output = Vec::new();
    let agent = client.connect(sandbox)?;
    agent.set_read_timeout(patience)?;
    let evaluation = client::eval(agent, code, |event| {
        if let Event::Stdout(bytes) = event {
            output.extend_from_slice(bytes);
        }
    })?;
    match evaluation.error {
        Some(exception) => bail!("{}: {}", exception.name, exception.value.trim()),
        None => Ok(String::from_utf8_lossy(&output).into_owned()),
    }
}
