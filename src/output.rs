//! Results on standard output, and errors on standard error.

use std::io::{ErrorKind, Write};
use std::time::SystemTime;

use anyhow::Result;

/// The exit code when Forkling itself fails, as opposed to a command in a sandbox.
pub const FAILURE: u8 = 125;

/// An error may quote a guest, so it is escaped.
pub fn report(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(printable).collect();
    eprintln!("forkling: {}", lines.join("\n"));
}

/// Reports each error as it comes, and gives the exit code.
pub fn report_all(errors: impl Iterator<Item = anyhow::Error>) -> u8 {
    if errors.inspect(report).count() == 0 { 0 } else { FAILURE }
}

/// Prints a result. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<u8> {
    print(serde_json::to_string_pretty(value)?).map(|()| 0)
}

/// Escapes whatever could steer a terminal or reorder the text on it, line breaks included.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Lines up columns. The last is not padded.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// The same below a line of headings.
pub fn table_with<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    table(&Vec::from_iter([header.map(str::to_owned)].into_iter().chain(rows)))
}

/// The same, but each column in `optional` is left out unless it has something to show.
pub fn table_without_empty<const N: usize>(
    optional: &[&str],
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut rows = Vec::from_iter([header.map(str::to_owned)].into_iter().chain(rows));
    let is_empty = |column: usize| rows[1..].iter().all(|row| ["", "-"].contains(&&*row[column]));
    let dropped =
        Vec::from_iter((0..N).filter(|column| optional.contains(&header[*column]) && is_empty(*column)));
    for (row, column) in
        (0..rows.len()).flat_map(|row| dropped.iter().rev().map(move |column| (row, *column)))
    {
        rows[row][column].clear();
        rows[row][column..].rotate_left(1);
    }
    table(&rows)
}

/// Prints a list as JSON, or as a table with a row for each item.
pub fn show<T: serde::Serialize, const N: usize>(
    items: Vec<T>,
    json: bool,
    header: [&str; N],
    row: impl Fn(T) -> [String; N],
) -> Result<u8> {
    if json { print_json(&items) } else { print(table_with(header, items.into_iter().map(row))).map(|()| 0) }
}

/// How long ago a time in RFC 3339 was, in one unit.
pub fn age(time: &str) -> String {
    let since =
        humantime::parse_rfc3339(time).ok().and_then(|time| SystemTime::now().duration_since(time).ok());
    match since.unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// A cell that may have nothing to show.
pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_shown_and_other_text_is_kept() {
        assert_eq!(super::printable("é \x1b[2J\u{9b}\n\u{202e}"), r"é \u{1b}[2J\u{9b}\n\u{202e}");
    }
}
