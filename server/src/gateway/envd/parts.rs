//! Reads a multipart body in bounded memory.
//!
//! The parser takes all that its source has ready, and looks for the end of a part's headers without limit.
//! So its source has a valve, which lets one piece through each time that the parser cannot go on without.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use axum::body::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use multer::{Field, Multipart};
use parking_lot::Mutex;

use super::envelope::broken;
use crate::http::{Problem, Result};

/// How much the parser may take without giving anything back.
const MAX_PER_STEP: usize = 1 << 20;

#[derive(Default)]
struct Valve {
    is_open: bool,
    passed: usize,
}

pub(super) struct Parts {
    parser: Multipart<'static>,
    valve: Arc<Mutex<Valve>>,
}

pub(super) struct Part {
    pub field: Field<'static>,
    valve: Arc<Mutex<Valve>>,
}

impl Parts {
    pub fn new(mut body: BoxStream<'static, io::Result<Bytes>>, content_type: &str) -> Result<Self> {
        let valve = Arc::<Mutex<Valve>>::default();
        let shared = valve.clone();
        let source = stream::poll_fn(move |context| {
            let mut valve = shared.lock();
            if !valve.is_open {
                return Poll::Pending;
            }
            if valve.passed > MAX_PER_STEP {
                return Poll::Ready(Some(Err(io::Error::other("a part's headers are too long"))));
            }
            let piece = ready!(body.poll_next_unpin(context));
            valve.is_open = false;
            valve.passed += piece.iter().flatten().map(Bytes::len).sum::<usize>();
            Poll::Ready(piece)
        });
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        Ok(Self { parser: Multipart::new(source, boundary), valve })
    }

    pub async fn next(&mut self) -> Result<Option<Part>> {
        let field = step(&self.valve, self.parser.next_field()).await?;
        Ok(field.map(|field| Part { field, valve: self.valve.clone() }))
    }
}

impl Part {
    pub async fn piece(&mut self) -> Result<Option<Bytes>> {
        step(&self.valve, self.field.chunk()).await
    }
}

async fn step<T>(valve: &Mutex<Valve>, parse: impl Future<Output = multer::Result<T>>) -> Result<T> {
    *valve.lock() = Valve::default();
    let mut parse = pin!(parse);
    poll_fn(|context| {
        loop {
            let outcome = parse.as_mut().poll(context);
            // If the valve was open all along, the body itself is pending, and will wake this task.
            if outcome.is_ready() || std::mem::replace(&mut valve.lock().is_open, true) {
                return outcome.map_err(malformed);
            }
        }
    })
    .await
}

fn malformed(error: multer::Error) -> Problem {
    match error {
        multer::Error::StreamReadFailed(cause) => broken(cause),
        _ => Problem::invalid(format!("malformed multipart body: {error}")),
    }
}
