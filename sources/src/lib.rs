//! What templates are built from: container images, registries, Dockerfiles and build contexts.
//!
//! - [`Image`] opens an image in a file or folder, and [`registry`] pulls one.
//! - [`dockerfile`] parses a Dockerfile into stages and steps.
//! - [`context`] packs a build context, and selects from it what a COPY or ADD takes.
//!
//! Everything here blocks. Archives are only ever read as streams: none is unpacked on the host.
//!
//! # Example
//!
//! ```
//! use forkling_sources::dockerfile::{Dockerfile, Instruction, Variables};
//!
//! let file = Dockerfile::parse(b"ARG TAG=3.12\nFROM python:$TAG\nWORKDIR $HOME/app\n")?;
//! let stage = &file.stages[0];
//! assert_eq!(file.base(stage, &file.global_args(&Variables::new())?)?, "python:3.12");
//!
//! // A step is expanded when its turn comes, with the variables that the image has by then.
//! let variables = Variables::from([("HOME".into(), "/root".into())]);
//! assert_eq!(file.expand(&stage.steps[0], &variables)?, Instruction::Workdir("/root/app".into()));
//! # Ok::<(), forkling_sources::Error>(())
//! ```
#![warn(missing_docs)]

#[macro_use]
mod error;

mod archive;
pub mod context;
mod digest;
pub mod dockerfile;
mod image;
mod reference;
pub mod registry;
mod stream;

pub use digest::Digest;
pub use error::{Error, Result};
pub use forkling_archive::layer::Chmod;
pub use image::{Config, Image, Layer};
