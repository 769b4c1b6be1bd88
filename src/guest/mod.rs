//! The commands that talk to a guest's agent. Each blocks, and returns the exit code.

mod copy;
mod eval;
mod exec;
mod forward;
mod peer;
mod ps;
mod relay;
mod shell;

use std::net::TcpStream;

use anyhow::anyhow;
use forkling_protocol::Error;

pub use copy::{copy_in, copy_out};
pub use eval::eval;
pub use exec::{ExecOptions, exec, parse_timeout};
pub use forward::{Audience, forward, parse_ports};
pub use ps::ps;
pub use relay::notify;
pub use shell::shell;

/// Opens a fresh stream to the agent's port.
pub type Connect<'a> = dyn Fn() -> anyhow::Result<TcpStream> + Sync + 'a;

/// Escapes whatever could steer a terminal or reorder the text on it, line breaks included.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Makes an error that may quote the guest safe to print.
fn defused(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!(printable(&format!("{:#}", error.into())))
}

fn unexpected() -> anyhow::Error {
    Error::Unexpected.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_shown_and_other_text_is_kept() {
        assert_eq!(super::printable("é \x1b[2J\u{9b}\n\u{202e}"), r"é \u{1b}[2J\u{9b}\n\u{202e}");
    }
}
