//! What the parser crate leaves undone: joining a command's lines, here-documents within a command, and words.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use regex_lite::{NoExpand, Regex};

/// The variables that words can use: a stage's ARGs, overridden by its ENV.
pub type Variables = BTreeMap<String, String>;

/// Variables can double at every step.
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
const MAX_PATTERN: usize = 1024;

type Rest<'a> = Peekable<Chars<'a>>;
/// The text, or what is wrong with it.
type Expanded = Result<String, String>;

/// Docker's expansion of words: quotes, escapes and variables, but no splitting and no commands.
pub struct Expander<'a> {
    pub escape: char,
    pub variables: &'a Variables,
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Word,
    DoubleQuotes,
    /// Quotes mean nothing here.
    HereDocument,
}

impl Expander<'_> {
    pub fn word(&self, word: &str) -> Expanded {
        self.until(&mut word.chars().peekable(), None, Within::Word, 0)
            .map_err(|error| format!("{error} in {word}"))
    }

    pub fn here_document(&self, text: &str) -> Expanded {
        Self { escape: '\\', ..*self }.until(&mut text.chars().peekable(), None, Within::HereDocument, 0)
    }

    fn until(&self, rest: &mut Rest, end: Option<char>, within: Within, depth: usize) -> Expanded {
        let mut out = String::new();
        loop {
            if depth > MAX_DEPTH || out.len() > MAX_BYTES {
                return Err("the variables are too long or too deeply nested".into());
            }
            let next = rest.next();
            if next == end {
                return Ok(out);
            }
            match (next.ok_or_else(|| format!("a closing {} is missing", end.unwrap_or_default()))?, within) {
                ('$', _) => out += &self.variable(rest, depth)?,
                ('"', Within::Word) => out += &self.until(rest, next, Within::DoubleQuotes, depth + 1)?,
                ('\'', Within::Word) => {
                    out.extend(std::iter::from_fn(|| rest.next_if(|&next| next != '\'')));
                    rest.next().ok_or("a closing ' is missing")?;
                }
                (escape, Within::Word) if escape == self.escape => out.extend(rest.next()),
                (escape, _) if escape == self.escape => {
                    let is_special = |&next: &char| next == '$' || next == escape || Some(next) == end;
                    out.push(rest.next_if(is_special).unwrap_or(escape));
                }
                (other, _) => out.push(other),
            }
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, rest: &mut Rest, depth: usize) -> Expanded {
        if depth > MAX_DEPTH {
            return Err("the variables are too deeply nested".into());
        }
        let braced = rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| rest.next_if(|&next| next.is_alphanumeric() || next == '_')).collect();
        let value = self.variables.get(&name).cloned();
        match (braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (true, true) => return Err("a variable's name is missing after ${".into()),
            _ if !braced || rest.next_if_eq(&'}').is_some() => return Ok(value.unwrap_or_default()),
            _ => {}
        }
        // With a colon, an empty variable counts as one that is not set.
        let colon = rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(colon && value.is_empty()));
        let operator = rest.next().ok_or("a closing } is missing")?;
        if !colon && "#%/".contains(operator) {
            return self.edit(&value.unwrap_or_default(), operator, rest, depth);
        }
        let word = self.until(rest, Some('}'), Within::Word, depth + 1)?;
        match operator {
            '-' => Ok(value.unwrap_or(word)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.ok_or(format!("{name} must be set ({word})")),
            _ => Err(format!("${{{name}{}{operator}…}} is not supported", if colon { ":" } else { "" })),
        }
    }

    /// `${V#prefix}`, `${V%suffix}` and `${V/old/new}`. A doubled operator takes the longest, or replaces all.
    fn edit(&self, value: &str, operator: char, rest: &mut Rest, depth: usize) -> Expanded {
        let is_doubled = rest.next_if_eq(&operator).is_some();
        let has_replacement =
            operator == '/' && rest.clone().take_while(|next| *next != '}').any(|next| next == '/');
        let pattern = self.pattern(rest, if has_replacement { '/' } else { '}' }, depth)?;
        let (any, kept) = if is_doubled { (".*", ".*?") } else { (".*?", ".*") };
        let regex = |before: &str, any: &str, after: &str| {
            let regex = Regex::new(&format!("(?s){before}{}{after}", pattern.join(any)));
            regex.map_err(|_| "the pattern is too long".to_owned())
        };
        Ok(match operator {
            '#' => regex("^", any, "")?.replace(value, "").into(),
            '%' => regex(&format!("^({kept})"), ".*", "$")?.replace(value, "$1").into(),
            _ => {
                let new = has_replacement.then(|| self.until(rest, Some('}'), Within::Word, depth + 1));
                let new = new.transpose()?.unwrap_or_default();
                let regex = regex("", ".*", "")?;
                let count = if is_doubled { regex.find_iter(value).count() } else { 1 };
                if count.saturating_mul(new.len()) > MAX_BYTES {
                    return Err("the variables are too long".into());
                }
                if pattern == [""] {
                    value.into()
                } else {
                    regex.replacen(value, count, NoExpand(&new)).into()
                }
            }
        })
    }

    /// Reads a shell's pattern up to `end`, as the regular expressions between its stars.
    fn pattern(&self, rest: &mut Rest, end: char, depth: usize) -> Result<Vec<String>, String> {
        let mut pieces = Vec::new();
        let mut piece = String::new();
        loop {
            let literal = match rest.next().ok_or("a closing } is missing")? {
                next if next == end => break,
                '*' => {
                    pieces.push(std::mem::take(&mut piece));
                    continue;
                }
                '?' => {
                    piece.push('.');
                    continue;
                }
                '$' => self.variable(rest, depth + 1)?,
                '"' => self.until(rest, Some('"'), Within::DoubleQuotes, depth + 1)?,
                '\'' => rest.by_ref().take_while(|next| *next != '\'').collect(),
                escape if escape == self.escape => rest.next().into_iter().collect(),
                other => other.into(),
            };
            piece += &regex_lite::escape(&literal);
            if pieces.len().max(piece.len()) > MAX_PATTERN {
                return Err("the pattern is too long".into());
            }
        }
        pieces.push(piece);
        Ok(pieces)
    }
}

/// Splits at blanks that are neither quoted nor escaped, and leaves each word as it was written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut escaped = false;
    let is_gap = |next: char| {
        match quote {
            _ if escaped => escaped = false,
            Some(open) if next == open => quote = None,
            Some('\'') => {}
            _ if next == escape => escaped = true,
            None if matches!(next, '"' | '\'') => quote = Some(next),
            None => return next.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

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
    let mut words = split(command, '\\').into_iter();
    let mut markers = Vec::new();
    while let Some(word) = words.next() {
        let after_digits = word.trim_start_matches(|next: char| next.is_ascii_digit());
        let Some(rest) = after_digits.strip_prefix("<<") else { continue };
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
