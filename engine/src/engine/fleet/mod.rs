//! What an engine does as one of a fleet. The daemon carries the requests and the questions between engines.

mod answers;
mod hand_over;
mod locate;
mod recovery;
mod spread;

pub use locate::{Location, Match, Routing};
