//! A command's latest output, by offset. Readers and claims hold the writer back; nothing else does.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::{Exit, Receipt};
use parking_lot::{Condvar, Mutex};

const CAPACITY: usize = 256 << 10;

/// Counted for each chunk, so that many tiny ones are bounded too.
const OVERHEAD: usize = 64;

/// How long a full buffer waits for a host that was cut off, as by a pause, before output is dropped.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Output {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    chunks: VecDeque<Chunk>,
    cost: usize,
    end: u64,
    /// The offset that each attached reader wants next.
    readers: BTreeMap<u64, u64>,
    next_reader: u64,
    /// What lies before this has reached a client. Having been written to a connection is not enough.
    delivered: u64,
    claims: usize,
    grace_ends: Option<Instant>,
    exit: Option<Exit>,
    seen_to_end: bool,
}

struct Chunk {
    offset: u64,
    kind: Kind,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl State {
    /// Drops the oldest chunks that no reader needs, and says whether the rest fit.
    fn trim(&mut self) -> bool {
        self.grace_ends.take_if(|end| *end <= Instant::now());
        let claimed = (self.claims > 0 || self.grace_ends.is_some()).then_some(self.delivered);
        let needed = self.readers.values().copied().chain(claimed).min().unwrap_or(u64::MAX);
        while self.cost > CAPACITY {
            let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end() <= needed) else { return false };
            self.cost -= chunk.bytes.len() + OVERHEAD;
        }
        true
    }
}

impl Output {
    /// Never blocks: the writer calls `wait_for_room` before it fetches more.
    pub fn push(&self, kind: Kind, bytes: &[u8]) {
        let state = &mut *self.state.lock();
        match state.chunks.back_mut() {
            Some(last) if last.kind == kind && last.bytes.len() + bytes.len() <= CHUNK => {
                last.bytes.extend_from_slice(bytes);
            }
            _ => {
                state.chunks.push_back(Chunk { offset: state.end, kind, bytes: bytes.to_vec() });
                state.cost += OVERHEAD;
            }
        }
        state.cost += bytes.len();
        state.end += bytes.len() as u64;
        state.trim();
        self.changed.notify_all();
    }

    /// Returns false if the deadline came first.
    pub fn wait_for_room(&self, deadline: Option<Instant>) -> bool {
        let mut state = self.state.lock();
        while !state.trim() {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return false;
            }
            match deadline.into_iter().chain(state.grace_ends).min() {
                Some(until) => _ = self.changed.wait_until(&mut state, until),
                None => self.changed.wait(&mut state),
            }
        }
        true
    }

    pub fn finish(&self, exit: Exit) {
        let mut state = self.state.lock();
        state.exit = Some(exit);
        state.seen_to_end = !state.readers.is_empty();
        self.changed.notify_all();
    }

    pub fn was_seen_to_end(&self) -> bool {
        self.state.lock().seen_to_end
    }

    /// Attaches where the receipts so far end.
    pub fn claim(self: &Arc<Self>) -> (Reader, Claim) {
        let mut state = self.state.lock();
        state.claims += 1;
        state.grace_ends = None;
        let delivered = state.delivered;
        drop(state);
        let reader = self.attach(delivered);
        let mut claim = Claim { output: self.clone(), given_up: false };
        // What has been dropped will never get a receipt.
        claim.settle(Receipt { offset: reader.start, last: false });
        (reader, claim)
    }

    /// Attaches at the kept offset nearest to `offset`.
    fn attach(self: &Arc<Self>, offset: u64) -> Reader {
        let mut state = self.state.lock();
        let start = offset.clamp(state.chunks.front().map_or(state.end, |chunk| chunk.offset), state.end);
        let id = state.next_reader;
        state.next_reader += 1;
        state.readers.insert(id, start);
        Reader { output: self.clone(), id, start }
    }
}

/// Keeps output until there is a receipt for it.
pub struct Claim {
    output: Arc<Output>,
    given_up: bool,
}

impl Claim {
    pub fn settle(&mut self, Receipt { offset, last }: Receipt) {
        self.given_up = last;
        let mut state = self.output.state.lock();
        state.delivered = offset.clamp(state.delivered, state.end);
        self.output.changed.notify_all();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.output.state.lock();
        state.claims -= 1;
        if !self.given_up {
            state.grace_ends = Some(Instant::now() + GRACE);
        }
        self.output.changed.notify_all();
    }
}

pub struct Reader {
    output: Arc<Output>,
    id: u64,
    pub start: u64,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Bytes(Kind, Vec<u8>),
    Exited(Exit),
    Detached,
}

impl Reader {
    pub fn next(&self) -> Next {
        let mut state = self.output.state.lock();
        loop {
            let Some(&offset) = state.readers.get(&self.id) else { return Next::Detached };
            if let Some(chunk) = state.chunks.get(state.chunks.partition_point(|chunk| chunk.end() <= offset))
            {
                let seen = usize::try_from(offset - chunk.offset).expect("the offset lies inside the chunk");
                let next = Next::Bytes(chunk.kind, chunk.bytes[seen..].to_vec());
                let end = chunk.end();
                state.readers.insert(self.id, end);
                self.output.changed.notify_all();
                return next;
            }
            if let Some(exit) = state.exit {
                return Next::Exited(exit);
            }
            self.output.changed.wait(&mut state);
        }
    }

    pub fn detach(&self) {
        self.output.state.lock().readers.remove(&self.id);
        self.output.changed.notify_all();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.detach();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(reader: &Reader) -> Vec<u8> {
        let next = || if let Next::Bytes(_, bytes) = reader.next() { Some(bytes) } else { None };
        std::iter::from_fn(next).flatten().collect()
    }

    fn write_all(output: &Output, bytes: &[u8]) {
        for piece in bytes.chunks(7001) {
            assert!(output.wait_for_room(None));
            output.push(Kind::STDOUT, piece);
        }
        output.finish(Exit::default());
    }

    fn pattern() -> Vec<u8> {
        (0..=250).cycle().take(10 * CAPACITY).collect()
    }

    #[test]
    fn an_attached_reader_misses_nothing() {
        let output = Arc::new(Output::default());
        let reader = output.attach(0);
        std::thread::spawn(move || write_all(&output, &pattern()));
        assert_eq!(read_all(&reader), pattern());
    }

    #[test]
    fn without_a_reader_only_the_tail_is_kept() {
        let output = Arc::new(Output::default());
        write_all(&output, &pattern());
        let reader = output.attach(0);
        let tail = read_all(&reader);
        assert!((CAPACITY / 2..=CAPACITY).contains(&tail.len()));
        assert_eq!(tail, pattern()[usize::try_from(reader.start).unwrap()..]);
    }

    #[test]
    fn a_stalled_reader_holds_the_writer_until_it_detaches() {
        let output = Arc::new(Output::default());
        let reader = output.attach(0);
        (0..5).for_each(|_| output.push(Kind::STDOUT, &[0; CHUNK]));
        assert!(!output.wait_for_room(Some(Instant::now())));
        reader.detach();
        assert!(output.wait_for_room(Some(Instant::now())));
        assert_eq!(reader.next(), Next::Detached);
    }

    #[test]
    fn output_without_a_receipt_outlasts_a_cut_but_not_a_farewell() {
        let output = Arc::new(Output::default());
        let (reader, mut claim) = output.claim();
        for _ in 0..5 {
            output.push(Kind::STDOUT, &[0; CHUNK]);
            reader.next();
        }
        claim.settle(Receipt { offset: 10, last: false });
        drop((reader, claim));
        assert!(!output.wait_for_room(Some(Instant::now())));

        let (reader, mut claim) = output.claim();
        assert_eq!(reader.start, 10);
        claim.settle(Receipt { offset: 10, last: true });
        drop((reader, claim));
        assert!(output.wait_for_room(Some(Instant::now())));
    }

    #[test]
    fn one_offset_counts_both_streams() {
        let output = Arc::new(Output::default());
        output.push(Kind::STDOUT, b"out");
        output.push(Kind::STDERR, b"err");
        assert_eq!(output.attach(4).next(), Next::Bytes(Kind::STDERR, b"rr".to_vec()));
        assert_eq!(output.attach(u64::MAX).start, 6);
    }
}
