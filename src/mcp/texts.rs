//! Cuts texts to what fits a model's context, and keeps the latest long ones so that it can ask for the rest.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

/// The most text in one part of an answer.
pub const MAX_TEXT: usize = 64 << 10;
/// The most of one stream of output that is kept.
pub const MAX_OUTPUT: usize = 16 << 20;
const MAX_KEPT: usize = 64 << 20;

/// The part of a long text that is shown at once.
#[derive(Clone, Copy)]
pub enum Part {
    Start,
    End,
}

#[derive(Default)]
pub struct Texts {
    /// Oldest first, each with its number.
    kept: Mutex<VecDeque<(u64, String)>>,
    /// How far the model has got in the output of a background command, by its sandbox and key.
    heard: Mutex<HashMap<(String, u64), u64>>,
}

fn advice(number: u64, offset: usize) -> String {
    format!("call read_more with id {number} and offset {offset}")
}

fn from(text: &str, number: u64, offset: usize) -> String {
    let end = text.floor_char_boundary(offset + MAX_TEXT);
    let shown = &text[text.floor_char_boundary(offset)..end];
    match text.len() - end {
        0 => shown.to_owned(),
        rest => format!("{shown}\n[{rest} more bytes left out; {}]", advice(number, end)),
    }
}

impl Texts {
    /// Gives the offset that was noted before.
    pub fn note_heard(&self, command: (String, u64), offset: u64) -> u64 {
        self.heard
            .lock()
            .expect("nothing panics while it holds the lock")
            .insert(command, offset)
            .unwrap_or(0)
    }

    pub fn cut(&self, text: String, part: Part) -> String {
        if text.len() <= MAX_TEXT {
            return text;
        }
        let mut kept = self.kept.lock().expect("nothing panics while it holds the lock");
        let number = kept.back().map_or(1, |(last, _)| last + 1);
        let shown = match part {
            Part::Start => from(&text, number, 0),
            Part::End => {
                let start = text.ceil_char_boundary(text.len() - MAX_TEXT);
                format!("[{start} earlier bytes left out; {}]\n{}", advice(number, 0), &text[start..])
            }
        };
        kept.push_back((number, text));
        while kept.len() > 1 && kept.iter().map(|(_, text)| text.len()).sum::<usize>() > MAX_KEPT {
            kept.pop_front();
        }
        shown
    }

    pub fn more(&self, number: u64, offset: usize) -> Result<String> {
        let kept = self.kept.lock().expect("nothing panics while it holds the lock");
        let found = kept.iter().find(|(own, _)| *own == number);
        let (_, text) =
            found.context("that text is no longer kept; make the call again, with its output in a file")?;
        ensure!(offset < text.len(), "that text has only {} bytes", text.len());
        Ok(from(text, number, offset))
    }
}
