//! Docker's expansion of words: quotes, escapes and variables, but no splitting and no commands.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// The variables that words can use: a stage's ARGs, overridden by its ENV.
pub type Variables = BTreeMap<String, String>;

/// Variables can double at every step.
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

type Rest<'a> = Peekable<Chars<'a>>;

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
    pub fn word(&self, word: &str) -> Result<String, String> {
        self.until(&mut word.chars().peekable(), None, Within::Word, 0)
            .map_err(|error| format!("{error} in {word}"))
    }

    pub fn here_document(&self, text: &str) -> Result<String, String> {
        Self { escape: '\\', ..*self }.until(&mut text.chars().peekable(), None, Within::HereDocument, 0)
    }

    fn until(
        &self,
        rest: &mut Rest,
        end: Option<char>,
        within: Within,
        depth: usize,
    ) -> Result<String, String> {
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
                ('"', Within::Word) => {
                    out += &self.until(rest, Some('"'), Within::DoubleQuotes, depth + 1)?
                }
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
    fn variable(&self, rest: &mut Rest, depth: usize) -> Result<String, String> {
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
        let word = self.until(rest, Some('}'), Within::Word, depth + 1)?;
        match operator {
            '-' => Ok(value.unwrap_or(word)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.ok_or(format!("{name} must be set ({word})")),
            _ => Err(format!("${{{name}{}{operator}…}} is not supported", if colon { ":" } else { "" })),
        }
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
