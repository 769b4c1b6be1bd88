//! Turns the agent's frames, which are not trusted, into the lines of JSON that the SDKs read.

use forkling_protocol::frame::{Frame, Kind};
use forkling_protocol::{Error, Exception, MAX_RESULT, Reply};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::text::Decoder;
use crate::gateway::agent::{reply_in, unexpected};
use crate::http::{Problem, Result};

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Line<'a> {
    NumberOfExecutions { execution_count: u64 },
    Stdout { text: &'a str, timestamp: i128 },
    Stderr { text: &'a str, timestamp: i128 },
    Result(&'a Formats<'a>),
    Error { name: &'a str, value: &'a str, traceback: &'a str },
    Keepalive,
    EndOfExecution,
}

/// The contents stay text, since a tree of them could take many times their size.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Formats<'a> {
    is_main_result: bool,
    text: Option<&'a RawValue>,
    html: Option<&'a RawValue>,
    markdown: Option<&'a RawValue>,
    svg: Option<&'a RawValue>,
    png: Option<&'a RawValue>,
    jpeg: Option<&'a RawValue>,
    pdf: Option<&'a RawValue>,
    latex: Option<&'a RawValue>,
    json: Option<&'a RawValue>,
    javascript: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    chart: Option<&'a RawValue>,
    extra: Option<&'a RawValue>,
}

impl Line<'_> {
    pub fn encode(&self) -> String {
        let json = serde_json::to_string(self).expect("plain data always encodes");
        let mut line = String::with_capacity(json.len() + 1);
        for character in json.chars() {
            match character {
                // In valid JSON these can only be white space.
                '\n' | '\r' => {}
                // Python ends a line at these too.
                '\u{85}' => line.push_str("\\u0085"),
                '\u{2028}' => line.push_str("\\u2028"),
                '\u{2029}' => line.push_str("\\u2029"),
                other => line.push(other),
            }
        }
        line + "\n"
    }
}

#[derive(Default)]
pub(super) struct Transcript {
    stdout: Decoder,
    stderr: Decoder,
    /// What has arrived of the next result.
    result: Vec<u8>,
    pub has_ended: bool,
}

impl Transcript {
    /// The lines that this frame completes, if any.
    pub fn take(&mut self, frame: &Frame) -> Result<String> {
        match frame.kind {
            Kind::STDOUT => Ok(output(Kind::STDOUT, &self.stdout.push(&frame.payload))),
            Kind::STDERR => Ok(output(Kind::STDERR, &self.stderr.push(&frame.payload))),
            Kind::DATA => {
                let fits = self.result.len() + frame.payload.len() <= MAX_RESULT;
                ensure!(fits, Problem::too_large(format!("a result may take {} MiB", MAX_RESULT >> 20)));
                self.result.extend_from_slice(&frame.payload);
                Ok(String::new())
            }
            Kind::END => {
                let json = std::mem::take(&mut self.result);
                let formats = serde_json::from_slice(&json)
                    .map_err(|error| Error::Malformed(format!("{:.200}", error.to_string())))?;
                Ok(Line::Result(&formats).encode())
            }
            _ => match reply_in(frame)? {
                Some(Reply::Evaluated(evaluation)) => Ok(self.end(evaluation.error)),
                Some(_) => Err(unexpected()),
                None => Ok(String::new()),
            },
        }
    }

    fn end(&mut self, error: Option<Exception>) -> String {
        self.has_ended = true;
        let mut lines =
            output(Kind::STDOUT, &self.stdout.finish()) + &output(Kind::STDERR, &self.stderr.finish());
        if let Some(Exception { name, value, traceback }) = &error {
            lines += &Line::Error { name, value, traceback }.encode();
        }
        lines + &Line::EndOfExecution.encode()
    }
}

fn output(kind: Kind, text: &str) -> String {
    let timestamp = jiff::Timestamp::now().as_nanosecond();
    match kind {
        _ if text.is_empty() => String::new(),
        Kind::STDOUT => Line::Stdout { text, timestamp }.encode(),
        _ => Line::Stderr { text, timestamp }.encode(),
    }
}

#[cfg(test)]
mod tests {
    use forkling_protocol::frame::MAX_PAYLOAD;

    use super::*;

    fn result(json: &str) -> Result<String> {
        let mut transcript = Transcript::default();
        transcript.take(&Frame { kind: Kind::DATA, payload: json.into() })?;
        transcript.take(&Frame { kind: Kind::END, payload: Vec::new() })
    }

    #[test]
    fn a_guest_cannot_make_a_result_into_two_lines_or_another_type() {
        let line = result("{\"type\":\"error\",\"json\":[1,\n\r\"\u{2028}\"]}").unwrap();
        assert_eq!(line.matches(['\n', '\r', '\u{2028}']).count(), 1);
        let parsed: serde_json::Value = serde_json::from_str(&line).unwrap();
        assert_eq!((&parsed["type"], &parsed["json"][1]), (&"result".into(), &"\u{2028}".into()));
        for broken in ["", "{", "{\"text\":NaN}", "{}{}"] {
            assert!(result(broken).is_err(), "{broken}");
        }
    }

    #[test]
    fn a_result_that_never_ends_is_refused_at_the_limit() {
        let (mut transcript, frame) =
            (Transcript::default(), Frame { kind: Kind::DATA, payload: vec![0; MAX_PAYLOAD] });
        let taken = (0..100).take_while(|_| transcript.take(&frame).is_ok()).count();
        assert_eq!(taken * MAX_PAYLOAD, MAX_RESULT);
    }
}
