"""Keeps two vCPUs busy with work that notices a wrong page, block, vector register or clock."""

import ctypes
import json
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path

PAGES = 512
PAGE = 4096
PAGES_PER_ROUND = 128
FILE = "/var/tmp/forkling-proof"
PATIENCE = 300

# The workers are processes. They count their rounds in this page, and leave the cause of a failure there.
board = mmap.mmap(-1, PAGE)
ROUNDS = {"memory": 0, "vectors": 8}
LET_GO = 16
FAILURE = 64
workers: list[int] = []


def rounds(worker: str) -> int:
    return int(struct.unpack_from("Q", board, ROUNDS[worker])[0])


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


def churn_memory(count_round: Callable[[], None]) -> None:
    """Checks and rewrites scattered pages, and a synced block of a file."""
    memory = mmap.mmap(-1, PAGES * PAGE, flags=mmap.MAP_PRIVATE)
    sums = [zlib.crc32(bytes(PAGE))] * PAGES
    file = os.open(FILE, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    block = b""
    number = 0
    clock = time.monotonic()
    while True:
        require(os.pread(file, PAGE, 0) == block, "a block of a file changed")
        for _ in range(PAGES_PER_ROUND):
            number += 1
            page = number * 37 % PAGES
            place = slice(page * PAGE, (page + 1) * PAGE)
            require(zlib.crc32(memory[place]) == sums[page], f"page {page} changed")
            block = memory[place] = struct.pack("Q", number) * (PAGE // 8)
            sums[page] = zlib.crc32(block)
        os.pwrite(file, block, 0)
        os.fsync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        before, clock = clock, time.monotonic()
        require(0 <= clock - before < PATIENCE, f"the monotonic clock jumped by {clock - before:.3f} s")
        count_round()


def vector_registers() -> tuple[int, int]:
    """The number of the widest, and the bytes in each."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line for line in lines if line.startswith("flags")).split()
    return (32, 64) if "avx512f" in flags else (16, 32) if "avx" in flags else (16, 16)


def moves(opcode: int, base: int) -> bytes:
    """Code that moves each vector register from or to the memory that the register `base` points at."""
    count, width = vector_registers()
    code = b""
    for register in range(count):
        is_low, is_first_half = not register & 8, not register & 16
        prefix = {
            16: [0xF3, 0x40 if is_low else 0x44, 0x0F],
            32: [0xC5, 0x7E | is_low << 7],
            64: [0x62, 0x61 | is_low << 7 | is_first_half << 4, 0x7E, 0x48],
        }[width]
        code += bytes([*prefix, opcode, 0x80 | (register & 7) << 3 | base]) + struct.pack(
            "I", register * width
        )
    return code


def address_of(buffer: mmap.mmap, offset: int = 0) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer, offset))


def hold_vectors(count_round: Callable[[], None]) -> None:
    """Fills every vector register, and spins until the next check lets it compare them."""
    load, store, rdi, rsi = 0x6F, 0x7F, 7, 6
    # cmp byte [rdx], 0; je back
    spin = bytes([0x80, 0x3A, 0x00, 0x74, 0xFB])
    code = mmap.mmap(-1, PAGE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(moves(load, rdi) + spin + moves(store, rsi) + b"\xc3")
    hold = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)(address_of(code))
    count, width = vector_registers()
    while True:
        given, found = os.urandom(count * width), ctypes.create_string_buffer(count * width)
        hold(given, found, address_of(board, LET_GO))
        require(found.raw == given, "a vector register changed")
        board[LET_GO] = 0
        count_round()


def spawn(name: str, work: Callable[[Callable[[], None]], None]) -> None:
    if pid := os.fork():
        workers.append(pid)
        return
    try:
        # The interpreter must still get a processor.
        os.nice(19)
        work(lambda: struct.pack_into("Q", board, ROUNDS[name], rounds(name) + 1))
    except BaseException as error:
        cause = str(error).encode()[:200]
        board[FAILURE : FAILURE + len(cause)] = cause
    finally:
        os._exit(1)


def start() -> None:
    spawn("memory", churn_memory)
    spawn("vectors", hold_vectors)


def stop() -> None:
    while workers:
        os.kill(workers[-1], 9)
        os.waitpid(workers.pop(), 0)


def check(sleep: float) -> None:
    """Sleeps, and then waits until the workers have checked all that they hold. Prints the clocks."""
    wall, started = time.time(), time.monotonic()
    time.sleep(sleep)
    slept = time.monotonic() - started
    goal = {"memory": rounds("memory") + PAGES // PAGES_PER_ROUND + 1, "vectors": rounds("vectors") + 1}
    board[LET_GO] = 1
    while any(rounds(name) < goal[name] for name in goal):
        has_ended = any(os.waitpid(pid, os.WNOHANG)[0] for pid in workers)
        require(not has_ended, board[FAILURE:].rstrip(b"\0").decode() or "a worker crashed")
        require(time.monotonic() - started < PATIENCE, "the workers have stopped")
        time.sleep(0.02)
    print(json.dumps({"wall": wall, "slept": slept, "monotonic": started}))


def describe() -> None:
    """Prints the kernel, its defences and the registers that are held."""
    flaws = {
        path.name: path.read_text() for path in Path("/sys/devices/system/cpu/vulnerabilities").iterdir()
    }
    mitigated = sorted(name for name, state in flaws.items() if state.startswith("Mitigation"))
    still_open = sorted(name for name, state in flaws.items() if state.startswith("Vulnerable"))
    with open("/proc/kallsyms") as symbols:
        is_moved = not next(line for line in symbols if line.endswith(" _stext\n")).startswith(
            "ffffffff81000000"
        )
    count, width = vector_registers()
    print(
        f"Linux {os.uname().release} on {os.cpu_count()} vCPUs",
        f"with {count} vector registers of {width * 8} bits;",
        f"kernel at {'a random' if is_moved else 'the default'} address;",
        f"mitigated: {' '.join(mitigated) or 'nothing'}; open: {' '.join(still_open) or 'nothing'}",
    )
