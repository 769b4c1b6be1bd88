//! The adapter for agents of version 1, which live on in the guests that booted with them.
//!
//! Such an agent keeps three file operations under a request of their own, takes a command's relative folder to be in
//! the user's home, and sends only whole files.

use std::io::{Read, Write};

use serde_json::json;

use crate::error::Error;
use crate::frame::{Frame, Kind};
use crate::job::JobRequest;
use crate::message::{Call, Request};
use crate::stream::{read_frame, write_frame, write_message};
use crate::tree::{TreeOperation, TreeRequest};

/// Passes a client's request on to `agent` in the old form. All else can then be copied both ways as it is.
///
/// `workdir` asks that agent for its image's working folder.
pub fn begin(
    client: &mut (impl Read + Write),
    agent: &mut (impl Read + Write),
    workdir: impl FnOnce() -> Result<Option<String>, Error>,
) -> Result<(), Error> {
    let frame = read_frame(client)?;
    let Ok(Call { mut request, .. }) = frame.message() else { return pass(agent, &frame) };
    let mut to_skip = 0;
    match &mut request {
        Request::Tree(TreeRequest { path, owner: Some(user), operation }) if is_copy(operation) => {
            let operation = match operation {
                TreeOperation::Replace { mode } => json!({ "type": "write", "mode": mode }),
                same => json!(same),
            };
            let request = json!({ "type": "file", "path": path, "user": user, "operation": operation });
            return write_message(agent, &json!({ "version": 1, "request": request }));
        }
        Request::Tree(TreeRequest { operation, .. }) => {
            if let TreeOperation::DownloadFrom { offset } = *operation {
                to_skip = offset;
                *operation = TreeOperation::Download;
            }
        }
        Request::Job(JobRequest::Start { command, .. }) => {
            if let Some(cwd) = &mut command.cwd
                && !cwd.starts_with(['/', '~'])
                && let Some(workdir) = workdir()?
            {
                *cwd = format!("{workdir}/{cwd}");
            }
        }
        _ => return pass(agent, &frame),
    }
    write_message(agent, &Call { version: 1, request })?;
    skip_data(client, agent, to_skip)
}

fn is_copy(operation: &TreeOperation) -> bool {
    matches!(operation, TreeOperation::Replace { .. } | TreeOperation::Pack | TreeOperation::Unpack { .. })
}

fn pass(to: &mut impl Write, frame: &Frame) -> Result<(), Error> {
    write_frame(to, frame.kind, &frame.payload)
}

fn skip_data(client: &mut impl Write, agent: &mut impl Read, mut to_skip: u64) -> Result<(), Error> {
    while to_skip > 0 {
        let frame = read_frame(agent)?;
        if frame.kind != Kind::DATA {
            return pass(client, &frame);
        }
        if let Some(rest @ [_, ..]) = frame.payload.get(usize::try_from(to_skip).unwrap_or(usize::MAX)..) {
            write_frame(client, Kind::DATA, rest)?;
        }
        to_skip = to_skip.saturating_sub(frame.payload.len() as u64);
    }
    Ok(())
}
