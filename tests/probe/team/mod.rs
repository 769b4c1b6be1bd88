//! Projects, keys, quotas, events, and the command line of another machine.

mod events;
mod listing;
mod projects;
mod quotas;
mod remote;
mod routes;
mod volumes;
pub mod webhooks;

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::{Forkling, Outcome};

/// Runs the words of `line`, with `key` if it is not empty.
pub fn run_as(forkling: &Forkling, key: &str, line: &str) -> Outcome {
    let mut command = forkling.command(&Vec::from_iter(line.split(' ')));
    command.envs(Some(("FORKLING_KEY", key)).filter(|_| !key.is_empty()));
    Outcome::of(&mut command, b"a value of some length")
}

/// Runs the words of `line` as the operator.
#[track_caller]
pub fn ok(forkling: &Forkling, line: &str) -> String {
    run_as(forkling, "", line).ok()
}

/// Makes a project, and returns an administrator's key for it.
pub fn project(forkling: &Forkling, name: &str) -> String {
    ok(forkling, &format!("project create {name}"));
    ok(forkling, &format!("key create {name}-admin --role administrator --project {name}"))
}

/// Returns the status, and the rest of the answer. `target` is the method and the path.
pub fn request(url: &str, key: Option<&str>, target: &str, body: &str) -> (u16, String) {
    let mut link = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let key = key.map(|key| format!("X-API-KEY: {key}\r\n")).unwrap_or_default();
    let connection = "Connection: close, upgrade\r\nUpgrade: forkling\r\n";
    let is_tunnel = ["/agent", "/console", "/lease"].iter().any(|end| target.ends_with(end));
    let (version, connection) = if is_tunnel { ("1.1", connection) } else { ("1.0", "") };
    let sent =
        format!("{target} HTTP/{version}\r\n{key}{connection}Content-Length: {}\r\n\r\n{body}", body.len());
    link.write_all(sent.as_bytes()).unwrap();
    let mut answer = Vec::new();
    link.read_to_end(&mut answer).unwrap();
    let answer = String::from_utf8_lossy(&answer);
    (answer[9..12].parse().unwrap(), answer[12..].to_owned())
}

/// The body of what [`request`] gives.
pub fn json_of(answer: &str) -> serde_json::Value {
    serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
}
