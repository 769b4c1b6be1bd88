"""Commands, code and files in a sandbox."""

from __future__ import annotations

import ast
import contextlib
import os
import secrets
import shlex
import signal
import stat
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, TypedDict, Unpack, cast

from ._agent import CHUNK, DATA, END, STDERR, STDOUT, Conversation, Message, converse, parse, unexpected
from ._errors import CommandError, EvalError, ForklingError, check_options
from ._http import Transport, cut
from ._results import Completed, Execution, Result
from ._tasks import Task

ROOT = "0"
MAX_OUTPUT = 16 << 20
MAX_RESULTS = 128 << 20
MAX_FILE = 1 << 30
# For interrupted code to end, before its connection is cut.
GRACE_SECONDS = 30

Language = Literal["python", "javascript", "typescript", "bash", "r", "java"]


class RunOptions(TypedDict, total=False):
    cwd: str
    env: Mapping[str, str]
    user: str
    """By default root."""
    timeout: float
    """The seconds of the guest's time after which it is killed."""


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    is_folder: bool
    mode: int
    link_target: str | None


class Output:
    """The end of each of the two streams."""

    def __init__(self) -> None:
        self._streams = {STDOUT: bytearray(), STDERR: bytearray()}
        self._left_out = {STDOUT: 0, STDERR: 0}

    def add(self, kind: int, payload: bytes) -> bool:
        """Returns whether the frame was output."""
        stream = self._streams.get(kind)
        if stream is not None:
            stream += payload
            self._left_out[kind] += max(0, len(stream) - MAX_OUTPUT)
            del stream[:-MAX_OUTPUT]
        return stream is not None

    def text(self, kind: int) -> str:
        note = f"[{self._left_out[kind]} earlier bytes left out]\n" if self._left_out[kind] else ""
        return note + self._streams[kind].decode(errors="replace")


def _follow(conversation: Conversation, offset: int, output: Output) -> Completed:
    while True:
        kind, payload, message = conversation.frame()
        if output.add(kind, payload):
            offset += len(payload)
            conversation.say({"offset": offset, "last": True})
        elif message.get("type") == "exited":
            timed_out, code = bool(message.get("timed_out")), message.get("code")
            code = 124 if timed_out else 128 + int(message.get("signal") or 0) if code is None else int(code)
            return Completed(code, output.text(STDOUT), output.text(STDERR), timed_out)


def _perform(transport: Transport, sandbox: str, request: Message) -> None:
    with converse(transport, sandbox, request, cancellable=False) as conversation:
        conversation.reply("done")


@contextlib.contextmanager
def _if_interrupted(stop: Callable[[], object]) -> Iterator[None]:
    """A lost connection does not stop what runs in the guest, so Ctrl-C and cancellation must."""
    try:
        yield
    except Exception:
        raise
    except BaseException:
        with contextlib.suppress(ForklingError):
            stop()
        raise


class Process:
    """A command that runs in the background. It goes with its sandbox through pauses and forks."""

    def __init__(self, transport: Transport, sandbox: str, pid: int) -> None:
        self._transport = transport
        self._sandbox = sandbox
        self._output = Output()
        self.pid = pid

    def wait(self) -> Completed:
        """Waits for its end. Of what it writes while nobody waits, the last 256 KiB are kept."""
        request = {"type": "job", "action": "follow", "job": {"pid": self.pid}}
        with converse(self._transport, self._sandbox, request) as conversation:
            return _follow(conversation, conversation.reply("joined")["offset"], self._output)

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signals its process group. SIGKILL reaches all that it started."""
        request = {"type": "job", "action": "signal", "job": {"pid": self.pid}, "signal": int(number)}
        _perform(self._transport, self._sandbox, request)


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def _start_request(command: str | Sequence[str], options: RunOptions, has_input: bool = False) -> Message:
    check_options(options, RunOptions, "a command")
    timeout = options.get("timeout")
    if not command or (timeout is not None and timeout <= 0):
        raise ValueError("the timeout must be more than 0" if command else "the command is empty")
    described = {
        "argv": ["/bin/sh", "-c", command] if isinstance(command, str) else list(command),
        "env": dict(options.get("env") or {}),
        "cwd": options.get("cwd"),
        "user": options.get("user") or ROOT,
        "stdin": has_input,
        "timeout_ms": None if timeout is None else max(1, round(timeout * 1000)),
    }
    return {
        "type": "job",
        "action": "start",
        "command": described,
        "base_env": {},
        "tag": secrets.token_hex(8),
    }


def _ending_in_repr(code: str) -> str:
    """IPython's own text for a value leaves out all but the first thousand items."""
    tree = ast.parse(code)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        # As bytes, which every interpreter shows alike.
        last.value = ast.BinOp(ast.Constant(b"%a"), ast.Mod(), ast.Tuple([last.value], ast.Load()))
    return ast.unparse(tree)


def _follow_cell(conversation: Conversation) -> tuple[Execution, str | None]:
    output, results, pending, size = Output(), [], bytearray(), 0
    while True:
        kind, payload, message = conversation.frame()
        output.add(kind, payload)
        if kind == DATA:
            size += len(payload)
            if size > MAX_RESULTS:
                raise ForklingError(f"the cell's results take over {MAX_RESULTS >> 20} MiB")
            pending += payload
        elif kind == END:
            results.append(Result(parse(bytes(pending))))
            pending.clear()
        elif message.get("type") == "evaluated":
            error = message.get("error") and str(message["error"]["traceback"])
            return Execution(results, output.text(STDOUT), output.text(STDERR), error), message.get("value")


class Guest:
    """The half of `Sandbox` that talks to its agent. Any of these calls resumes a paused sandbox."""

    id: str
    _transport: Transport

    def run(
        self,
        command: str | Sequence[str],
        *,
        check: bool = True,
        stdin: str | bytes | None = None,
        **options: Unpack[RunOptions],
    ) -> Completed:
        """Runs text with `sh -c`, or a list as it is. With `check`, a failure raises `CommandError`."""
        data = None if stdin is None else _as_bytes(stdin)
        with self._started(command, options, data is not None) as (conversation, pid):
            feeder = None if data is None else Task(lambda: self._feed(pid, data))
            try:
                completed = _follow(conversation, 0, Output())
            finally:
                if feeder:
                    feeder.scope.cancel()
        if check and completed.exit_code != 0:
            raise CommandError(repr(command if isinstance(command, str) else shlex.join(command)), completed)
        return completed

    @contextlib.contextmanager
    def _started(
        self, command: str | Sequence[str], options: RunOptions, has_input: bool = False
    ) -> Iterator[tuple[Conversation, int]]:
        """Gives the conversation that follows a new command, and its pid."""
        request = _start_request(command, options, has_input)
        kill = {
            "type": "job",
            "action": "signal",
            "job": {"tag": request["tag"]},
            "signal": int(signal.SIGKILL),
        }
        with (
            _if_interrupted(lambda: _perform(self._transport, self.id, kill)),
            converse(self._transport, self.id, request) as conversation,
        ):
            conversation.say({"offset": 0, "last": True})
            yield conversation, conversation.reply("joined")["pid"]

    def _feed(self, pid: int, data: bytes) -> None:
        job = {"type": "job", "job": {"pid": pid}}
        is_open = False
        try:
            with converse(self._transport, self.id, {**job, "action": "input"}) as conversation:
                conversation.reply("joined")
                is_open = True
                for start in range(0, len(data), CHUNK):
                    conversation.send(DATA, data[start : start + CHUNK])
                    conversation.reply("done")
            is_open = False
            _perform(self._transport, self.id, {**job, "action": "close_input"})
        except ForklingError:
            # A command need not read all of its input, but must not wait for ever for any.
            if not is_open:
                Process(self._transport, self.id, pid).kill()

    def start(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Process:
        """Starts a command, and leaves it running."""
        with self._started(command, options) as (_, pid):
            return Process(self._transport, self.id, pid)

    def _evaluate(
        self, cell: Message, language: Language, timeout: float | None
    ) -> tuple[Execution, str | None]:
        context = "default" if language == "python" else f"default-{language}"
        target = {"context": context, "id": secrets.randbits(63)}
        ended = threading.Event()

        def interrupt() -> None:
            _perform(self._transport, self.id, {"type": "interrupt", **target})

        def watch(conversation: Conversation) -> None:
            if not ended.wait(timeout):
                with contextlib.suppress(ForklingError):
                    interrupt()
                if not ended.wait(GRACE_SECONDS):
                    cut(conversation.stream)

        request = {"type": "eval", **target, **cell}
        with _if_interrupted(interrupt), converse(self._transport, self.id, request) as conversation:
            if timeout is not None:
                Task(lambda: watch(conversation))
            try:
                return _follow_cell(conversation)
            finally:
                ended.set()

    def eval(
        self, code: str, *, check: bool = True, language: Language = "python", timeout: float | None = None
    ) -> Execution:
        """Runs a cell in the lasting interpreter. With `check`, an exception in it raises `EvalError`.

        After `timeout` seconds it is interrupted.
        """
        execution, _ = self._evaluate({"code": code, "notebook": {}}, language, timeout)
        if check and execution.error is not None:
            raise EvalError(execution)
        return execution

    def value(self, code: str, *, timeout: float | None = None) -> Any:
        """Runs Python, and gives its last value, which must be made of numbers, text and containers."""
        execution, quoted = self._evaluate({"code": _ending_in_repr(code)}, "python", timeout)
        if execution.error is not None:
            raise EvalError(execution)
        text = quoted
        try:
            text = ast.literal_eval(quoted or "b'None'").decode()
            return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, AttributeError, MemoryError, RecursionError):
            advice = "convert it in the guest, as with float() or .tolist(), or use eval()"
            raise ForklingError(f"{text!s:.200} is not a plain value, or is too long; {advice}") from None

    def _files(self, path: str, **operation: object) -> contextlib.AbstractContextManager[Conversation]:
        request = {"type": "tree", "path": path, "owner": ROOT, "operation": operation}
        return converse(self._transport, self.id, request)

    def read_bytes(self, path: str) -> bytes:
        """A file of up to 1 GiB. Relative paths start in root's home."""
        data = bytearray()
        with self._files(path, type="download") as conversation:
            while (frame := conversation.frame())[0] != END:
                data += frame[1] if frame[0] == DATA else b""
                if len(data) > MAX_FILE:
                    raise ForklingError(f"{path} has over 1 GiB; copy it with `forkling cp`", "invalid")
        return bytes(data)

    def read_text(self, path: str, encoding: str = "utf-8") -> str:
        return self.read_bytes(path).decode(encoding)

    def write(self, path: str, data: str | bytes) -> None:
        """Makes or replaces a file, and the folders that it needs."""
        with self._files(path, type="upload", metadata={}) as conversation:
            conversation.write(_as_bytes(data))
            conversation.send(END)
            conversation.reply("details")

    def upload(self, source: str | os.PathLike[str], path: str) -> None:
        """Copies a file or folder of this machine to `path`. A folder is merged with one that is there."""
        source = os.path.realpath(source, strict=True)
        name = None if os.path.isdir(source) else os.path.basename(source)

        def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            # Otherwise a second name of a file would be sent as a hard link, which copies do not have.
            archive.inodes.clear()  # type: ignore[attr-defined]
            return entry if entry.isfile() or entry.isdir() or entry.issym() else None

        with self._files(path, type="unpack", name=name) as conversation:
            sink = cast(IO[bytes], conversation)
            with tarfile.open(
                fileobj=sink, mode="w|", bufsize=64 << 10, format=tarfile.GNU_FORMAT
            ) as archive:
                archive.add(source, "item", filter=plain)
            conversation.send(END)
            conversation.reply("done")

    def files(self, path: str, *, depth: int = 1) -> list[FileInfo]:
        """What a folder holds, by name, to that many levels."""
        found: list[FileInfo] = []
        with self._files(path, type="walk", depth=depth) as conversation:
            while (entry := conversation.reply("details", "done"))["type"] == "details":
                if len(found) > 100_000:
                    raise unexpected()
                mode = entry["mode"]
                is_folder, target = stat.S_ISDIR(mode), entry.get("link_target")
                found.append(FileInfo(entry["path"], entry["size"], is_folder, stat.S_IMODE(mode), target))
        return found
