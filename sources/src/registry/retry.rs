//! Trying again: requests that fail for a while, and downloads that break off.

use std::io::{self, Read};
use std::thread::sleep;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_RANGE, RETRY_AFTER};

use super::transport::Body;
use crate::error::{Error, Result};

const WAITS: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];
/// A server that asks for more patience gets none.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// The error for a response that is no success.
pub fn refusal(status: StatusCode, retry_after: Option<Duration>, message: String) -> Error {
    match status.as_u16() {
        408 | 429 | 500 | 502..=504 => Error::Unavailable { message, retry_after },
        _ => Error::Registry(message),
    }
}

pub fn retry_after(response: &Response) -> Option<Duration> {
    response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok().map(Duration::from_secs)
}

/// Repeats `request` for a few seconds while its server is unavailable, if `is_worth_it`.
pub fn patiently<S, T>(
    state: &mut S,
    is_worth_it: impl Fn(&S) -> bool,
    request: impl Fn(&mut S) -> Result<T>,
) -> Result<T> {
    for usual in WAITS {
        match request(state) {
            Err(Error::Unavailable { retry_after, .. })
                if is_worth_it(state) && retry_after <= Some(LONGEST_WAIT) =>
            {
                sleep(usual.max(retry_after.unwrap_or_default()));
            }
            outcome => return outcome,
        }
    }
    request(state)
}

/// A download that goes on where it broke off. `get` asks for the bytes from an offset, which must never change.
pub struct Resuming<F> {
    get: F,
    body: Body,
    offset: u64,
    /// Breaks since the last byte came.
    breaks: usize,
}

impl<F: FnMut(u64) -> Result<Body>> Resuming<F> {
    pub fn new(mut get: F) -> Result<Self> {
        Ok(Self { body: get(0)?, get, offset: 0, breaks: 0 })
    }

    fn reopen(&mut self) -> io::Result<()> {
        let mut body = (self.get)(self.offset).map_err(io::Error::other)?;
        let range = body.0.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        let start = range.and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
        // A server that knows no ranges sends all again. A wrong start fails the digest.
        let known = self.offset.saturating_sub(start.unwrap_or(0));
        io::copy(&mut (&mut body).take(known), &mut io::sink())?;
        self.body = body;
        Ok(())
    }
}

impl<F: FnMut(u64) -> Result<Body>> Read for Resuming<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut outcome = self.body.read(buffer);
        while outcome.is_err() && self.breaks < WAITS.len() {
            sleep(WAITS[self.breaks]);
            self.breaks += 1;
            outcome = self.reopen().and_then(|()| self.body.read(buffer));
        }
        outcome.inspect(|length| {
            self.offset += *length as u64;
            self.breaks = 0;
        })
    }
}
