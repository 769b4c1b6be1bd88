//! A 16550 UART whose far end is a socket.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::poller::{Poller, Source};
use crate::{Error, Interrupts, Result, SERIAL_LINE, Section, Sections};

const SECTION: &str = "serial";
const VERSION: u32 = 1;

const DATA: u8 = 0;
const MODEM_CONTROL: u8 = 4;
const LOOPBACK: u8 = 1 << 4;
const FIFO_SIZE: usize = 64;

const OUTPUT_LIMIT: usize = 1024;
/// How long an unfinished line may wait for its end.
const FLUSH_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };

type Uart = vm_superio::Serial<Line, NoEvents, Vec<u8>>;

/// Remembers an edge instead of raising it, so that a restore can leave out the ones that are
/// already in the interrupt controller's saved state.
#[derive(Default)]
struct Line(std::cell::Cell<bool>);

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.set(true);
        Ok(())
    }
}

pub(crate) struct Serial {
    uart: Uart,
    host: Host,
}

/// The side of the port that is not the guest's state.
struct Host {
    console: UnixStream,
    interrupts: Arc<dyn Interrupts>,
    poller: Arc<Poller>,
    timer: OwnedFd,
    timer_armed: bool,
    input: Input,
    /// The guest has read input since it last wrote, so someone is waiting for its next byte.
    answering: bool,
}

#[derive(PartialEq)]
enum Input {
    Watched,
    /// The UART has no room, so input waits in the socket.
    Held,
    Ended,
}

#[derive(Serialize, Deserialize)]
struct Saved(#[serde(with = "SavedFields")] SerialState);

/// The fields of [`SerialState`], in the order in which they are stored.
#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct SavedFields {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Serial {
    pub fn new(console: UnixStream, interrupts: Arc<dyn Interrupts>, poller: Arc<Poller>) -> Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)
            .map_err(Error::system("create the serial port's timer"))?;
        poller.watch(&timer, Source::FlushTimer)?;
        poller.watch(&console, Source::Console)?;
        let host = Host {
            console,
            interrupts,
            poller,
            timer,
            timer_armed: false,
            input: Input::Watched,
            answering: false,
        };
        Ok(Self { uart: Uart::new(Line::default(), Vec::new()), host })
    }

    pub fn read(&mut self, register: u8, data: &mut [u8]) {
        let room = self.uart.fifo_capacity();
        data.fill_with(|| self.uart.read(register));
        self.host.answering |= self.uart.fifo_capacity() > room;
        self.release_input();
    }

    pub fn write(&mut self, register: u8, data: &[u8]) {
        for &byte in data {
            // Neither a `Vec` nor `Line` can fail.
            let _ = self.uart.write(register, byte);
        }
        self.deliver_interrupt();
        self.release_input();
        let buffered = self.uart.writer().len();
        if register != DATA || buffered == 0 {
            return;
        }
        if std::mem::take(&mut self.host.answering)
            || data.contains(&b'\n')
            || buffered >= OUTPUT_LIMIT
            || !self.arm_timer()
        {
            self.flush();
        }
    }

    /// Sends buffered output. What does not fit is dropped: a slow reader must not stall a vCPU.
    pub fn flush(&mut self) {
        let output = self.uart.writer_mut();
        if !output.is_empty() {
            let _ = rustix::net::send(&self.host.console, output, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            output.clear();
        }
    }

    pub fn timer_expired(&mut self) {
        let _ = rustix::io::read(&self.host.timer, &mut [0; 8]);
        self.host.timer_armed = false;
        self.flush();
    }

    /// Moves as much input from the socket as the FIFO can take.
    pub fn receive(&mut self) -> Result<()> {
        let room = self.room();
        if room == 0 {
            return self.stop_input(Input::Held);
        }
        let mut input = [0; FIFO_SIZE];
        match rustix::net::recv(&self.host.console, &mut input[..room], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Ok((0, _)) | Err(_) => self.stop_input(Input::Ended),
            Ok((len, _)) => {
                // No more was read than there is room for.
                let _ = self.uart.enqueue_raw_bytes(&input[..len]);
                self.deliver_interrupt();
                if len == room { self.stop_input(Input::Held) } else { Ok(()) }
            }
        }
    }

    /// Closes the console, with whatever input waits in it, and turns to another.
    pub fn rewire(&mut self, console: UnixStream) -> Result<()> {
        if self.host.input == Input::Watched {
            self.host.poller.unwatch(&self.host.console)?;
        }
        self.host.console = console;
        self.host.input = Input::Watched;
        self.host.poller.watch(&self.host.console, Source::Console)
    }

    pub fn save(&mut self) -> Section {
        // Output belongs to this console, and must not be repeated by every restored copy.
        self.flush();
        let Self { uart, host: _ } = self;
        Section::encode(SECTION, VERSION, &Saved(uart.state()))
    }

    pub fn restore(&mut self, sections: &mut Sections) -> Result<()> {
        let Saved(state) = sections.take(SECTION, VERSION)?;
        self.uart = Uart::from_state(&state, Line::default(), NoEvents, Vec::new())
            .map_err(|error| Error::invalid(SECTION, error))?;
        self.uart.interrupt_evt().0.set(false);
        Ok(())
    }

    fn room(&mut self) -> usize {
        // A UART in loopback mode discards outside input.
        if self.uart.read(MODEM_CONTROL) & LOOPBACK == 0 {
            self.uart.fifo_capacity().min(FIFO_SIZE)
        } else {
            0
        }
    }

    fn stop_input(&mut self, why: Input) -> Result<()> {
        self.host.input = why;
        self.host.poller.unwatch(&self.host.console)
    }

    /// Waits for an empty FIFO, so that input moves in batches. A failure is retried on the next access.
    fn release_input(&mut self) {
        if self.host.input == Input::Held
            && self.room() == FIFO_SIZE
            && self.host.poller.watch(&self.host.console, Source::Console).is_ok()
        {
            self.host.input = Input::Watched;
        }
    }

    fn deliver_interrupt(&self) {
        if self.uart.interrupt_evt().0.take() {
            self.host.interrupts.pulse(SERIAL_LINE);
        }
    }

    fn arm_timer(&mut self) -> bool {
        if !self.host.timer_armed {
            let once = Itimerspec { it_interval: Timespec::default(), it_value: FLUSH_DELAY };
            self.host.timer_armed =
                rustix::time::timerfd_settime(&self.host.timer, TimerfdTimerFlags::empty(), &once).is_ok();
        }
        self.host.timer_armed
    }
}
