//! The probe's hardware: start-up, ports, the vector register and the arena's memory.
#![allow(unsafe_code, reason = "a freestanding program has nothing under it to do these things")]

use core::arch::{asm, global_asm};
use core::ptr;

use crate::pattern::PAGE_WORDS;

const SERIAL_DATA: u16 = 0x3f8;
const SERIAL_INTERRUPT_ENABLE: u16 = 0x3f9;
const PIC_COMMAND: u16 = 0x20;
const PIC_DATA: u16 = 0x21;
const I8042_COMMAND: u16 = 0x64;

/// Every line of the PIC but the serial port's.
const OTHER_LINES: u8 = !(1 << 4);
const INTERRUPT_FLAG: u64 = 1 << 9;

/// The registers of the first virtio device, which is the disk.
pub const DEVICE_PAGE: u64 = 0xd000_0000;

const PAGE: u64 = 4096;
const LARGE_PAGE: u64 = 2 << 20;
const GIGABYTE: u64 = 1 << 30;
const ARENA_START: u64 = 32 << 20;
const HIGH_RAM_START: u64 = 4 * GIGABYTE;
/// Room for 64 GiB of RAM and the hole below 4 GiB.
const GIGABYTES: u64 = 66;

// As in boot.s.
const TABLE_FLAGS: u64 = 0x27;
const LARGE_PAGE_FLAGS: u64 = 0xe7;

// Offsets in Linux's `boot_params`.
const E820_COUNT: usize = 0x1e8;
const E820_TABLE: usize = 0x2d0;

global_asm!(include_str!("boot.s"), boot = sym boot, serve = sym wake, gigabytes = const GIGABYTES);

unsafe extern "C" {
    static mut gigabyte_table: u64;
    static mut first_directory: u64;
    static mut directories: u64;
    static mut state: State;
    static mut wake_flags: u64;
}

#[repr(C, packed)]
struct E820Entry {
    start: u64,
    len: u64,
    kind: u32,
}

/// All that the probe remembers between commands, apart from the arena and the vector register.
#[repr(C)]
pub struct State {
    pub arena: Arena,
    pub commands: u8,
}

/// The RAM from 32 MiB up, as pages numbered across the hole.
#[repr(C)]
pub struct Arena {
    low_pages: u64,
    high_pages: u64,
}

/// One page of the arena.
pub struct Page(*mut u64);

impl Arena {
    pub fn pages(&self) -> u64 {
        self.low_pages + self.high_pages
    }

    pub fn page(&self, number: u64) -> Page {
        assert!(number < self.pages());
        let address = match number.checked_sub(self.low_pages) {
            Some(high) => HIGH_RAM_START + high * PAGE,
            None => ARENA_START + number * PAGE,
        };
        Page(address as *mut u64)
    }
}

impl Page {
    pub fn address(&self) -> u64 {
        self.0 as u64
    }

    pub fn get(&self, index: u64) -> u64 {
        // SAFETY: the page is mapped RAM that holds no Rust object, and the word is inside it.
        unsafe { self.0.add((index % PAGE_WORDS) as usize).read_volatile() }
    }

    pub fn set(&self, index: u64, word: u64) {
        // SAFETY: as for `get`.
        unsafe { self.0.add((index % PAGE_WORDS) as usize).write_volatile(word) }
    }
}

/// Entered once from boot.s, with the loader's `boot_params`.
unsafe extern "C" fn boot(params: *const u8) -> ! {
    let mut arena = Arena { low_pages: 0, high_pages: 0 };
    // SAFETY: the boot protocol puts the table there, and loaders keep it below 32 MiB, which is mapped.
    let table = unsafe {
        core::slice::from_raw_parts(
            params.add(E820_TABLE).cast::<E820Entry>(),
            params.add(E820_COUNT).read().into(),
        )
    };
    for entry in table.iter().filter(|entry| entry.kind == 1) {
        let end = (entry.start + entry.len).min(GIGABYTES * GIGABYTE);
        for (start, pages) in [(ARENA_START, &mut arena.low_pages), (HIGH_RAM_START, &mut arena.high_pages)] {
            if (entry.start..end).contains(&start) {
                *pages = (end - start) / PAGE;
                map(start, end);
            }
        }
    }
    // SAFETY: nothing else runs, and no reference to the state exists yet.
    unsafe { ptr::write(&raw mut state, State { arena, commands: 0 }) };

    // The PIC, with vectors from 0x20 and automatic end of interrupt, so that a wake costs no exit
    // for that. All lines but the serial port's are masked.
    write_port(PIC_COMMAND, 0x11);
    for byte in [0x20, 0x04, 0x03, OTHER_LINES] {
        write_port(PIC_DATA, byte);
    }
    write_port(SERIAL_INTERRUPT_ENABLE, 1);
    wake()
}

fn map(start: u64, end: u64) {
    for large_page in start / LARGE_PAGE..end.div_ceil(LARGE_PAGE) {
        let (gigabyte, slot) = ((large_page / 512 % GIGABYTES) as usize, (large_page % 512) as usize);
        // SAFETY: boot.s reserves these tables, the indices are in range, and the entries being
        // filled were absent or get the value that they had.
        unsafe {
            let directory = if gigabyte == 0 {
                &raw mut first_directory
            } else {
                (&raw mut directories).add(gigabyte * 512)
            };
            directory.add(slot).write_volatile((large_page * LARGE_PAGE) | LARGE_PAGE_FLAGS);
            if slot == 0 {
                (&raw mut gigabyte_table).add(gigabyte).write_volatile(directory as u64 | TABLE_FLAGS);
            }
        }
    }
}

/// Entered from boot.s, on an empty stack, after each interrupt.
extern "C" fn wake() -> ! {
    // An interrupt starts this function afresh, so none may come during a command. The PIC keeps it for later.
    if has_interrupts_on() {
        write_port(PIC_DATA, u8::MAX);
    }
    let remembered = &raw mut state;
    // SAFETY: there is one thread, and the last call's reference ended before it went to sleep.
    crate::serve(unsafe { &mut *remembered });
    if has_interrupts_on() {
        write_port(PIC_DATA, OTHER_LINES);
    }
    // SAFETY: this faults into boot.s, which never comes back here.
    unsafe { asm!("hlt", options(noreturn)) }
}

fn has_interrupts_on() -> bool {
    // SAFETY: there is one thread, and boot.s only reads the word.
    unsafe { (&raw const wake_flags).read_volatile() & INTERRUPT_FLAG != 0 }
}

/// From the next wake on, commands run with the interrupt flag set, as Linux mostly does. KVM then takes page
/// faults asynchronously.
pub fn turn_interrupts_on() {
    let flags = &raw mut wake_flags;
    // SAFETY: there is one thread, and `wake` keeps interrupts away from commands.
    unsafe { flags.write_volatile(flags.read_volatile() | INTERRUPT_FLAG) }
}

pub fn map_devices() {
    map(3 * GIGABYTE, DEVICE_PAGE + PAGE);
}

/// These three are for the disk's driver, whose addresses are aligned and hold no Rust object.
pub fn read_u32(address: u64) -> u32 {
    // SAFETY: see above.
    unsafe { (address as *const u32).read_volatile() }
}

pub fn write_u32(address: u64, value: u32) {
    // SAFETY: see above.
    unsafe { (address as *mut u32).write_volatile(value) }
}

pub fn write_u64(address: u64, value: u64) {
    // SAFETY: see above.
    unsafe { (address as *mut u64).write_volatile(value) }
}

/// The next byte of input, or zero if there is none.
pub fn receive() -> u8 {
    let byte;
    // SAFETY: reading the UART has no effect on memory.
    unsafe { asm!("in al, dx", out("al") byte, in("dx") SERIAL_DATA, options(nostack)) };
    byte
}

pub fn send(byte: u8) {
    write_port(SERIAL_DATA, byte);
}

fn write_port(port: u16, byte: u8) {
    // SAFETY: none of the ports in this file has an effect on memory.
    unsafe { asm!("out dx, al", in("al") byte, in("dx") port, options(nostack)) };
}

pub fn set_vector(low: u64, high: u64) {
    // SAFETY: only the registers named change.
    unsafe {
        asm!("movq xmm15, {}", "movq xmm0, {}", "punpcklqdq xmm15, xmm0", in(reg) low, in(reg) high, out("xmm0") _, out("xmm15") _);
    }
}

pub fn vector() -> [u64; 2] {
    let (low, high);
    // SAFETY: only the registers named change.
    unsafe {
        asm!("movq {}, xmm15", "movhlps xmm0, xmm15", "movq {}, xmm0", out(reg) low, out(reg) high, out("xmm0") _)
    };
    [low, high]
}

pub fn shut_down() {
    write_port(I8042_COMMAND, 0xfe);
}

pub fn crash() -> ! {
    // SAFETY: the fault has no handler, so the machine stops.
    unsafe { asm!("ud2", options(noreturn)) }
}
