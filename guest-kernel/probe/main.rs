//! The probe guest: writes and sums memory on command from the serial port, and sleeps in between.
#![no_std]
#![no_main]
#![deny(unsafe_code)]
#![warn(clippy::cast_possible_truncation, clippy::undocumented_unsafe_blocks)]

mod disk;
mod machine;
mod pattern;
mod wire;

use core::ops::Range;

use machine::{Arena, State};
use pattern::{PAGE_WORDS, Touch};

/// Obeys commands until there is no more input.
fn serve(state: &mut State) {
    loop {
        let command = machine::receive();
        if command == 0 {
            return;
        }
        state.commands = state.commands.wrapping_add(1);
        match command {
            wire::PING => machine::send(state.commands),
            wire::SHUT_DOWN => machine::shut_down(),
            wire::CRASH => machine::crash(),
            _ => {
                if obey(command, &state.arena).is_none() {
                    machine::send(wire::REFUSED);
                }
                machine::send(wire::DONE);
            }
        }
    }
}

/// Takes all of a command's numbers before it refuses, so that none is mistaken for a command.
fn obey(command: u8, arena: &Arena) -> Option<()> {
    match command {
        wire::PAGES => answer(arena.pages()),
        wire::FILL => store(arena, pages(arena)?, pattern::fill_word),
        wire::ZERO => store(arena, pages(arena)?, |_| 0),
        wire::WRITE => {
            let (pages, seed) = (pages(arena), number());
            store(arena, pages?, |index| pattern::seeded_word(seed, index));
        }
        wire::CHECKSUM => {
            let sums = pages(arena)?
                .map(|page| arena.page(page))
                .map(|page| pattern::page_sum(|index| page.get(index)));
            answer(sums.fold(0, pattern::mix));
        }
        wire::TOUCH => {
            let request =
                Touch { seed: number(), span: number(), start: number(), reads: number(), writes: number() };
            answer(touch(arena, &request)?);
        }
        wire::SAVE | wire::LOAD => {
            let (pages, on_disk) = (pages(arena), number());
            let pages = pages.filter(|pages| !pages.is_empty())?;
            let len = u32::try_from((pages.end - pages.start) * PAGE_WORDS * 8).ok()?;
            disk::transfer(command == wire::SAVE, arena.page(pages.start).address(), len, on_disk)?;
        }
        wire::INTERRUPTS_ON => machine::turn_interrupts_on(),
        wire::SET_VECTOR => machine::set_vector(number(), number()),
        wire::GET_VECTOR => machine::vector().into_iter().for_each(answer),
        _ => return None,
    }
    Some(())
}

fn store(arena: &Arena, pages: Range<u64>, word: impl Fn(u64) -> u64) {
    for number in pages {
        let page = arena.page(number);
        for index in 0..PAGE_WORDS {
            page.set(index, word(number * PAGE_WORDS + index));
        }
    }
}

fn touch(arena: &Arena, touch: &Touch) -> Option<u64> {
    if touch.span == 0 || touch.span > arena.pages() {
        return None;
    }
    let sum = (0..touch.reads).map(|step| arena.page(touch.page(step)).get(0)).fold(0, pattern::mix);
    for number in (0..touch.writes).map(|step| touch.page(step)) {
        let page = arena.page(number);
        page.set(0, touch.rewrite(number, page.get(0)));
    }
    Some(sum)
}

fn pages(arena: &Arena) -> Option<Range<u64>> {
    let (first, count) = (number(), number());
    first.checked_add(count).filter(|end| *end <= arena.pages()).map(|end| first..end)
}

/// Polls, since the host sends a command in one piece.
fn number() -> u64 {
    let mut number = 0;
    loop {
        let digit = machine::receive();
        if digit != 0 && wire::decode(&mut number, digit) {
            return number;
        }
    }
}

fn answer(number: u64) {
    wire::encode(number, machine::send);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    machine::crash()
}
