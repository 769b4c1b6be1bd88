//! What the parser crate leaves undone: joining a command's lines, and here-documents within a command.

use super::words;

/// The line that starts at `start`, joined with its continuations, and the offset of the next.
pub fn logical_line(text: &str, start: usize, escape: char) -> (String, usize) {
    let (mut joined, mut end) = (String::new(), start);
    for line in text[start..].split_inclusive('\n') {
        let is_first = end == start;
        end += line.len();
        if !is_first && (line.trim().is_empty() || line.trim_start().starts_with('#')) {
            continue;
        }
        let continued = line.trim_end().strip_suffix(escape).filter(|head| !head.ends_with(escape));
        joined += continued.unwrap_or(line);
        if continued.is_none() {
            break;
        }
    }
    (joined.trim().to_owned(), end)
}

/// A word such as `<<EOF`, `<<-"EOF"` or `3<<EOF`.
pub struct Marker {
    name: String,
    strips_tabs: bool,
}

pub fn markers(command: &str) -> Vec<Marker> {
    let marker = |word: &str| {
        let rest = word.trim_start_matches(|next: char| next.is_ascii_digit()).strip_prefix("<<")?;
        let name = rest.strip_prefix('-').unwrap_or(rest).replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<'))
            .then_some(Marker { name, strips_tabs: rest.starts_with('-') })
    };
    words::split(command, '\\').into_iter().filter_map(marker).collect()
}

impl Marker {
    /// The here-document at the start of `text`, and its length there with the closing line.
    pub fn read(&self, text: &str) -> Result<(String, usize), String> {
        let (mut body, mut length) = (String::new(), 0);
        for line in text.split_inclusive('\n') {
            length += line.len();
            let line = if self.strips_tabs { line.trim_start_matches('\t') } else { line };
            if line.trim_end_matches('\n') == self.name {
                return Ok((body, length));
            }
            body += line;
        }
        Err(format!("no line {} ends the here-document", self.name))
    }
}
