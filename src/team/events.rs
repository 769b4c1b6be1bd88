//! `events`.

use std::io::{self, Write};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use forkling_engine::{ErrorKind, EventInfo, EventOptions};

use crate::output::printable;
use crate::session::Session;

const PAGE: usize = 1000;
const WAIT_MS: u64 = 30_000;
const RETRY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct EventArguments {
    /// Show only those about this id or name
    #[arg(value_name = "SUBJECT")]
    subject: Option<String>,
    /// Go on to print new ones as they come, also through a restart of the daemon
    #[arg(short, long)]
    follow: bool,
    /// Begin with the latest so many, up to 1000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    last: usize,
    /// Begin after the one with this number instead; 0 gives all that are kept
    #[arg(long, value_name = "NUMBER", conflicts_with = "last")]
    after: Option<u64>,
    /// Show what sandboxes with --log-network reached or were denied instead
    #[arg(long)]
    network: bool,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

fn line(EventInfo { sequence, time, kind, subject, name, actor, reason, source, .. }: &EventInfo) -> String {
    let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let direction = if kind == "sandbox.rolled_back" { "to" } else { "from" };
    let source = source.as_ref().map(|source| format!(" {direction} {source}")).unwrap_or_default();
    let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let actor = actor.as_deref().unwrap_or("the daemon");
    printable(&format!("{sequence:<6} {time}  {kind:19}  {subject}{name}{source}, by {actor}{reason}"))
}

pub fn events(
    session: &Session,
    EventArguments { subject, follow, last, after, network, json }: EventArguments,
) -> Result<u8> {
    let mut client = session.client()?;
    let mut options = EventOptions::default();
    options.subject = subject;
    options.network = network;
    options.after = after;
    options.limit = if after.is_some() { PAGE } else { last };
    let mut events = client.events(&options)?;
    loop {
        for event in &events {
            let text = if json { serde_json::to_string(event)? } else { line(event) };
            match writeln!(io::stdout(), "{text}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(0),
                written => written?,
            }
        }
        if !follow && (after.is_none() || events.len() < PAGE) {
            return Ok(0);
        }
        options.after = events.last().map(|event| event.sequence).or(options.after).or(Some(0));
        options.limit = PAGE;
        options.wait_ms = if follow { WAIT_MS } else { 0 };
        events = match client.events(&options) {
            // It waits for the next daemon, and starts none, since `stop` must hold.
            Err(error) if follow && matches!(error.kind(), ErrorKind::Failed | ErrorKind::RateLimited) => {
                loop {
                    sleep(RETRY);
                    if let Ok(Some(next)) = session.running_client() {
                        client = next;
                        break Vec::new();
                    }
                }
            }
            other => other?,
        };
    }
}
