//! A mount's connection to the host. Every restore ends it, and operations then wait for the next.

use forkling_protocol::volume::{self, Answer, Operation};
use fuser::Errno;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::answer::Connection;

#[derive(Default)]
pub struct Link {
    /// Held for the whole of an exchange.
    turn: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
enum State {
    #[default]
    Waiting,
    Attached(Connection),
    Unmounted,
}

impl Link {
    pub fn attach(&self, connection: Connection) {
        self.set(State::Attached(connection));
    }

    /// Makes every operation fail from now on.
    pub fn close(&self) {
        self.set(State::Unmounted);
    }

    fn set(&self, state: State) {
        *self.state.lock() = state;
        self.changed.notify_all();
    }

    /// Waits for the exchange under way, and keeps others from beginning. Gives the connection as it is then.
    pub fn hold(&self) -> (MutexGuard<'_, ()>, Option<Connection>) {
        let turn = self.turn.lock();
        let State::Attached(connection) = &*self.state.lock() else { return (turn, None) };
        (turn, Some(connection.clone()))
    }

    /// Gives up a connection, unless another has taken its place.
    pub fn detach(&self, lost: &Connection) {
        let mut state = self.state.lock();
        if matches!(&*state, State::Attached(own) if Connection::ptr_eq(own, lost)) {
            *state = State::Waiting;
        }
    }

    fn connection(&self) -> Result<Connection, Errno> {
        let mut state = self.state.lock();
        loop {
            match &*state {
                State::Waiting => self.changed.wait(&mut state),
                State::Attached(connection) => return Ok(connection.clone()),
                State::Unmounted => return Err(Errno::ESTALE),
            }
        }
    }

    /// The host holds the mounts before it saves a guest, so an exchange is cut only if the guest did not answer that.
    /// One that may then have been carried out, and must not be twice, fails.
    pub fn ask(&self, operation: &Operation) -> Result<Answer, Errno> {
        let _turn = self.turn.lock();
        loop {
            let connection = self.connection()?;
            let sent = volume::send(&mut &*connection, operation);
            let is_sent = sent.is_ok();
            match sent.and_then(|()| volume::receive(&mut &*connection)) {
                Ok(Answer::Failed(number)) => return Err(Errno::from_i32(number)),
                Ok(answer) => return Ok(answer),
                Err(_) => self.detach(&connection),
            }
            if is_sent && !operation.is_idempotent() {
                return Err(Errno::EIO);
            }
        }
    }
}
