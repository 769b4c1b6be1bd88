//! The `Range` header of a download.

use std::ops::Range;

/// The bytes that the header asks for in a file of `size` bytes; empty if the file has none of them.
///
/// `None` for several ranges, other units and bad syntax. HTTP lets a server answer those with the whole file.
pub(super) fn parse(header: &str, size: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.trim().split_once('-')?;
    let number = |text: &str| text.parse::<u64>().ok();
    match (first, last) {
        ("", length) => Some(size.saturating_sub(number(length)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) => {
            let first = number(first)?;
            let last = number(last)?;
            (first <= last).then(|| first..last.saturating_add(1).min(size))
        }
    }
}
