//! The guest's contexts: lasting interpreters of Python, Bash and JavaScript.

mod context;
mod contexts;
mod process;
mod runner;

pub use contexts::Contexts;
