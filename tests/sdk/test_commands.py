"""Commands and terminals through the SDK, and the parts of Connect that the SDK does not use."""

import asyncio
import hashlib
import json
import os
import struct

import e2b
import httpx
import pytest


def read_until(handle, text):
    seen = ""
    for out, _, pty in handle:
        seen += out or (pty or b"").decode()
        if text in seen:
            return seen
    raise AssertionError(f"{text!r} never came, only {seen!r}")


def post(sandbox, method, body, content_type="application/json", **headers):
    headers |= {**sandbox.connection_config.sandbox_headers, "content-type": content_type}
    url = f"{os.environ['E2B_SANDBOX_URL']}/process.Process/{method}"
    return httpx.post(url, content=body, headers=headers, timeout=60, trust_env=False)


def stream(sandbox, method, message, **headers):
    data = json.dumps(message).encode()
    body = struct.pack(">BI", 0, len(data)) + data
    rest = post(sandbox, method, body, "application/connect+json", **headers).content
    while rest:
        end = 5 + int.from_bytes(rest[1:5])
        yield json.loads(rest[5:end])
        rest = rest[end:]


def test_a_command_gives_its_output_and_its_exit_code(sandbox):
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("seq 100000; echo oops >&2; exit 3")
    assert failed.value.stdout.split() == [str(number) for number in range(1, 100001)]
    assert (failed.value.stderr, failed.value.exit_code) == ("oops\n", 3)


def test_users_folders_and_variables():
    with e2b.Sandbox.create(envs={"A": "sandbox", "B": "sandbox"}) as sandbox:
        show = "echo $USER $PWD $A $B $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID"
        shown = sandbox.commands.run(show, envs={"B": "own"}).stdout.split()
        assert shown == ["user", "/home/user", "sandbox", "own", "true", sandbox.sandbox_id, "base"]
        assert sandbox.commands.run("echo $UID $PWD", user="root", cwd="/etc").stdout == "0 /etc\n"
        with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
            sandbox.commands.run("true", user="nobody-here")
        with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
            sandbox.commands.run("true", cwd="/missing")

        sandbox.commands.run("sed -i /^user:/d /etc/passwd", user="root")
        assert sandbox.commands.run("echo $UID").stdout == "0\n"


def test_input_arrives_in_order_and_can_be_closed(sandbox):
    pieces = [os.urandom(300_000), b"", os.urandom(5)]
    command = sandbox.commands.run("md5sum", background=True, stdin=True)
    command.send_stdin("first")
    sandbox.commands.stream_input(command.pid, pieces)
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.md5(b"first" + b"".join(pieces)).hexdigest()

    deaf = sandbox.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="takes no input"):
        deaf.send_stdin("lost")


def test_background_commands_are_listed_and_killed(sandbox):
    command = sandbox.commands.run("sleep 600", background=True, envs={"A": "1"}, cwd="/tmp")
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs, listed.cwd) == (
        command.pid,
        "sleep 600",
        {"A": "1"},
        "/tmp",
    )
    assert command.kill()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        command.wait()
    assert sandbox.commands.list() == []
    assert not command.kill()
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(999_999)


def test_a_timeout_ends_the_command(sandbox):
    command = sandbox.commands.run("sleep 600", background=True, timeout=2)
    with pytest.raises(e2b.TimeoutException):
        command.wait()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sandbox.commands.connect(command.pid).wait()


def test_a_terminal_is_resized_and_joined_again(sandbox):
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    terminal.disconnect()
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=97))
    terminal = sandbox.pty.connect(terminal.pid)
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    read_until(terminal, "31 97")
    assert terminal.wait().exit_code == 0


def test_a_stream_lives_through_a_fork_and_a_snapshot_and_the_fork_can_join(sandbox):
    command = sandbox.commands.run("echo before; read word; echo $word", background=True, stdin=True)
    read_until(command, "before\n")
    sandbox.commands.list()
    [child] = sandbox.fork()
    with child:
        e2b.Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
        command.send_stdin("parent\n")
        child.commands.send_stdin(command.pid, "child\n")
        assert command.wait().stdout == "before\nparent\n"
        assert child.commands.connect(command.pid).wait().stdout == "child\n"


def test_a_command_that_ended_unseen_keeps_its_result(sandbox):
    command = sandbox.commands.run("read; echo late; exit 7", background=True, stdin=True)
    sandbox.pause()
    sandbox.connect()
    sandbox.commands.send_stdin(command.pid, "\n")
    sandbox.commands.run(f"while kill -0 {command.pid}; do sleep 0.1; done")
    with pytest.raises(e2b.CommandExitException) as ended:
        sandbox.commands.connect(command.pid).wait()
    assert (ended.value.stdout, ended.value.exit_code) == ("late\n", 7)


async def test_pauses_in_mid_flow_lose_and_repeat_nothing(sandbox):
    sandbox = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    seen, flowing = [], asyncio.Event()

    def note(text):
        seen.append(text)
        flowing.set()

    command = await sandbox.commands.run("exec seq inf", background=True, on_stdout=note, timeout=0)
    for _ in range(3):
        await flowing.wait()
        await sandbox.pause()
        with pytest.raises(e2b.SandboxException, match=r"paused|cut"):
            await command.wait()
        flowing.clear()
        await sandbox.connect()
        command = await sandbox.commands.connect(command.pid, on_stdout=note, timeout=0)
    await flowing.wait()
    await command.kill()
    with pytest.raises(e2b.CommandExitException):
        await command.wait()
    lines = "".join(seen).split("\n")[:-1]
    assert next((at for at, line in enumerate(lines, 1) if line != str(at)), None) is None


async def test_killing_the_sandbox_ends_the_stream(sandbox):
    sandbox = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    command = await sandbox.commands.run("sleep 600", background=True)
    await sandbox.kill()
    with pytest.raises(e2b.TimeoutException, match="sandbox was killed or reached its end of life"):
        await command.wait()


def test_tags_keep_alives_and_deadlines(sandbox):
    start = {"process": {"cmd": "sleep", "args": ["600"]}, "tag": "nap"}
    limits = {"connect-timeout-ms": "3000", "keepalive-ping-interval": "1"}
    first, *between, last = stream(sandbox, "Start", start, **limits)
    assert {"event": {"keepalive": {}}} in between
    assert last["error"]["code"] == "deadline_exceeded"

    again, ended, last = stream(sandbox, "Connect", {"process": {"tag": "nap"}})
    assert (again, ended["event"]["end"]["status"], last) == (first, "signal: killed", {})


def test_what_is_not_supported_is_refused(sandbox):
    other_codec = post(sandbox, "List", b"", "application/proto")
    assert (other_codec.status_code, other_codec.json()["code"]) == (415, "unimplemented")
    assert "novel" in post(sandbox, "List", b'{"novel": 1}').json()["message"]
    assert post(sandbox, "Novel", b"{}").status_code == 501
    assert b"at most" in post(sandbox, "Start", b"\0\xff\xff\xff\xff", "application/connect+json").content
