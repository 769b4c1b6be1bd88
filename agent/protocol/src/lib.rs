//! The wire protocol between the host and the guest's agent.
//!
//! The host opens one connection for each operation and sends a [`Call`]. The agent answers with
//! [`Reply`] messages and raw bytes, all in [`frame`]s. [`JobRequest`] is the API for processes, and
//! [`TreeRequest`] that for files. Agents live on inside paused guests, and [`version_1`] adapts to the old ones.
//!
//! ```no_run
//! use forkling_protocol::{Command, client};
//!
//! # let stream = std::os::unix::net::UnixStream::pair()?.0;
//! // `stream` comes from `Engine::connect`.
//! let command = Command { argv: vec!["uname".into()], ..Command::default() };
//! let mut output = client::Output::new(4096);
//! let exit = client::run(stream, command, |event| output.add(event))?;
//! println!("{:?}: {}", exit.code, output.text().concat());
//! # Ok::<(), forkling_protocol::Error>(())
//! ```

#![warn(missing_docs)]

pub mod client;
mod context;
mod error;
pub mod frame;
mod image;
mod job;
mod message;
mod mount;
pub mod network;
pub mod stream;
mod survey;
mod tree;
pub mod version_1;
pub mod volume;

pub use context::*;
pub use error::{Error, Failure, FailureKind};
pub use image::*;
pub use job::*;
pub use message::*;
pub use survey::*;
pub use tree::*;
