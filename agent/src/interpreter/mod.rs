//! The guest's contexts: lasting interpreters of Python, Bash, JavaScript, TypeScript, R and Java.

mod context;
mod contexts;
mod process;
mod runner;

pub use contexts::Contexts;
