"""The JavaScript runner, on the host's Node, which starts far sooner than a guest's on the emulated host."""

import json
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

RUNNER = Path(__file__).parents[2] / "agent/src/interpreter/interpreter.js"
HEADER = struct.Struct("<BI")
MESSAGE, DATA, INTERRUPTIBLE = 0, 3, 255


@pytest.fixture
def run(tmp_path):
    """Plays the agent. Gives a cell's result, with its error if it had one."""
    ours, theirs = socket.socketpair()
    ours.settimeout(30)
    frames = ours.makefile("rb")

    def receive(interrupt=False):
        result = b""
        while True:
            kind, length = HEADER.unpack(frames.read(HEADER.size))
            payload = frames.read(length)
            if kind == MESSAGE:
                return json.loads(result or "{}") | json.loads(payload)["evaluation"]
            if kind == DATA:
                result += payload
            if kind == INTERRUPTIBLE and interrupt:
                node.send_signal(signal.SIGINT)

    def run(code, env=None, interrupt=False, reseed=False):
        cell = json.dumps({"code": code, "env": env or {}, "reseed": reseed}).encode()
        ours.sendall(HEADER.pack(MESSAGE, len(cell)) + cell)
        return receive(interrupt)

    with ours, frames, subprocess.Popen(["node", RUNNER], stdin=theirs, cwd=tmp_path) as node:
        theirs.close()
        try:
            receive()
            yield run
        finally:
            node.kill()


def test_names_last_and_may_be_declared_again(run):
    assert run("let a = 1") == {}
    assert run("let b = await Promise.resolve(a + 1); ({ b })")["json"] == {"b": 2}
    assert run("let a = 'x'; a.repeat(5 << 20)")["text"] == "x" * (5 << 20)


def test_modules_are_imported_from_the_working_folder(run, tmp_path):
    (tmp_path / "own.mjs").write_text("export default 1; export const two = 2")
    code = """
    import one, { two as second } from './own.mjs'
    import * as all from "./own.mjs";
    [one, second, all.two, (await import('node:path')).sep, require('os').EOL, "import 'text'"]
    """
    assert run(code)["json"] == [1, 2, 2, "/", "\n", "import 'text'"]


def test_errors_are_described_and_variables_last_for_one_cell(run):
    error = run("throw new TypeError(process.env.ONCE)", env={"ONCE": "here"})["error"]
    assert (error["name"], error["value"]) == ("TypeError", "here")
    assert run("'ONCE' in process.env")["text"] == "false"
    assert run("1 +")["error"]["name"] == "SyntaxError"


@pytest.mark.parametrize(
    "endless", ["while (true) {}", "for (;;) process.stdout.write('')", "await new Promise(() => {})"]
)
def test_an_interrupt_ends_the_cell_and_keeps_the_names(run, endless):
    run("const kept = 7")
    assert "interrupted" in run(endless, interrupt=True)["error"]["value"]
    assert run("kept")["text"] == "7"


def test_math_random_is_uniform(run):
    numbers = run("Array.from({ length: 20000 }, Math.random)")["json"]
    assert len(set(numbers)) == len(numbers)
    assert all(0 <= number < 1 for number in numbers)
    assert all(1700 < sum(int(number * 10) == tenth for number in numbers) < 2300 for tenth in range(10))


def test_a_reseed_drops_the_numbers_that_were_drawn_ahead(run):
    run("var fs = require('fs'), reads = 0, read = fs.readSync")
    run("fs.readSync = (...all) => (reads++, read(...all))")
    draw = "Math.random(); reads"
    assert [run(draw, reseed=reseed)["text"] for reseed in (False, False, True)] == ["1", "1", "2"]
