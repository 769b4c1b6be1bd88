//! The rows that `doctor` prints.

use std::fmt;

use crate::output::{printable, table};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
    /// Neither good nor bad.
    Fact,
}

#[derive(Default)]
pub struct Findings {
    rows: Vec<[String; 3]>,
    has_failure: bool,
}

impl Findings {
    /// The text may quote a guest, so it is escaped.
    pub fn add(&mut self, verdict: Verdict, subject: &str, text: impl ToString) {
        self.has_failure |= verdict == Verdict::Fail;
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
            Verdict::Fact => "",
        };
        self.rows.push([verdict.to_owned(), subject.to_owned(), printable(&text.to_string())]);
    }

    /// A row, and below it what to do.
    pub fn add_with_fix(&mut self, verdict: Verdict, subject: &str, text: impl ToString, fix: &str) {
        self.add(verdict, subject, text);
        self.add(Verdict::Fact, "", format!("fix: {fix}"));
    }

    pub fn has_failure(&self) -> bool {
        self.has_failure
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&table(&self.rows))
    }
}
