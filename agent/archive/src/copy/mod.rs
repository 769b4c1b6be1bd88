//! Files and folders as tar streams, with the rules of `cp -rH` in both directions.
//!
//! An archive holds one file or folder named `item`, depth first. The receiver alone decides
//! where that goes and what it is called.

mod pack;
mod replace;
mod unpack;

pub use pack::pack;
pub use replace::write_file;
pub use unpack::unpack;

const ROOT: &str = "item";

/// Set-user-id and set-group-id bits never cross: the copy has another owner.
const KEPT_MODE: u32 = 0o1777;

/// The name that a copy of `source` gets inside a folder. `folder/.` has none: its contents merge.
pub fn name_of(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| is_plain_name(name.as_bytes()))
}

fn is_plain_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/')
}
