//! What this machine says of its processor and its kernel.

use std::fs;

/// A field of the first processor in `/proc/cpuinfo`.
pub fn cpu_field(name: &str) -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = info.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    field.map_or("", |(_, value)| value.trim()).to_owned()
}

/// Their number and their model.
pub fn processors() -> String {
    format!("{} × {}", std::thread::available_parallelism().map_or(1, usize::from), cpu_field("model name"))
}
