//! Folders of the host, mounted through FUSE. `forkling_protocol::volume` explains the split with the host.

mod filesystem;
mod link;
mod nodes;
mod table;

pub use table::Mounts;
