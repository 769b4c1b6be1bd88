//! What the parser crate leaves undone: joining a command's lines, and here-documents within a command.

use super::words;

/// The line that starts at `start`, joined with its continuations, and the offset of the next.
pub fn logical_line(text: &str, start: usize, escape: char) -> (String, usize) {
    let mut joined = String::new();
    let mut end = start;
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
    /// As in `<< EOF`, which may also be a shift in a sum.
    pub is_spaced: bool,
}

pub fn markers(command: &str) -> Vec<Marker> {
    let mut words = words::split(command, '\\').into_iter();
    let mut markers = Vec::new();
    while let Some(word) = words.next() {
        let Some(rest) = word.trim_start_matches(|next: char| next.is_ascii_digit()).strip_prefix("<<")
        else {
            continue;
        };
        let attached = Some(rest.strip_prefix('-').unwrap_or(rest)).filter(|name| !name.is_empty());
        let name = attached.or_else(|| words.next()).unwrap_or_default().replace(['"', '\'', '\\'], "");
        if !name.is_empty() && !name.contains('<') {
            markers.push(Marker { name, strips_tabs: rest.starts_with('-'), is_spaced: attached.is_none() });
        }
    }
    markers
}

impl Marker {
    /// The here-document at the start of `text`, and its length there with the closing line.
    pub fn read(&self, text: &str) -> Result<(String, usize), String> {
        let mut body = String::new();
        let mut length = 0;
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
