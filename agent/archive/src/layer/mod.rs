//! Files as an image keeps them: tar streams with owners, every mode bit, links and attributes.
//!
//! Paths here are relative to a root, and links are followed as if that root were `/`. Nothing guards
//! against another process that changes the tree meanwhile, so only guests unpack.

mod chmod;
mod choice;
mod gather;
mod item;
mod paths;
mod reader;
mod unpack;
pub mod wildcard;

pub use chmod::Chmod;
pub use choice::{Chosen, Found};
pub use gather::gather;
pub use item::{Item, Kind};
pub use paths::{Tree, resolve};
pub use reader::Reader;
pub use unpack::{Overrides, apply, make_folder, place};
