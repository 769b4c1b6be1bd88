"""The guest's lasting Python interpreter: runs the cells that the agent sends.

Standard input starts out as a socket to the agent, carrying framed JSON. Output needs no
forwarding: descriptors 1 and 2 are pipes that the agent reads.
"""

from __future__ import annotations

import _thread
import ast
import builtins
import contextlib
import functools
import importlib.util
import json
import linecache
import os
import random
import signal
import struct
import sys
import time
import traceback
import types
import warnings
from collections.abc import Callable, Coroutine, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

HEADER = struct.Struct("<BI")
RESEED_SIGNAL = signal.SIGURG

# In characters. Even at six bytes of JSON each, all that an outcome holds fits in one frame.
MAX_VALUE = 500_000
MAX_ERROR = 50_000


class Generators:
    """Reseeds the global random generators after a fork, unless the user seeded them."""

    def __init__(self) -> None:
        self.chosen: set[str] = set()
        self.seeders: dict[str, Callable[..., Any]] = {}
        self.finding = False
        self.watch(random)
        if "numpy.random" in sys.modules:
            self.watch(sys.modules["numpy.random"])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        """Watches numpy.random from its import on, before anyone can hold on to its `seed`."""
        if name != "numpy.random" or self.finding:
            return None
        self.finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_watch(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self.watch(module)

            loader.exec_module = execute_and_watch
        return spec

    def watch(self, module: types.ModuleType) -> None:
        self.seeders[module.__name__] = module.seed
        for name in ("seed", "setstate", "set_state", "set_bit_generator"):
            if hasattr(module, name):
                self.wrap(module, name)

    def wrap(self, module: types.ModuleType, name: str) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            given = args[0] if args else next((v for k, v in kwargs.items() if k != "version"), None)
            if given is None:
                self.chosen.discard(module.__name__)
            else:
                self.chosen.add(module.__name__)
            return result

        # Pickle finds a function by these two.
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name
        setattr(module, name, wrapper)

    def reseed(self, *_: object) -> None:
        if "random" not in self.chosen:
            self.seeders["random"](int.from_bytes(os.urandom(32), "little"))
        if "numpy.random" in self.seeders and "numpy.random" not in self.chosen:
            # As a signal handler this may have interrupted the very code that holds the lock.
            lock = sys.modules["numpy.random"].mtrand._rand._bit_generator.lock
            if lock.acquire(timeout=0.05):
                lock.release()
                self.seeders["numpy.random"](struct.unpack("8I", os.urandom(32)))
            else:
                _thread.start_new_thread(self.retry, ())

    @staticmethod
    def retry() -> None:
        time.sleep(0.05)
        os.kill(os.getpid(), RESEED_SIGNAL)


@functools.cache
def event_loop() -> Any:
    """One loop for all cells, so that what one of them opens another can use."""
    import asyncio

    return asyncio.new_event_loop()


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio

    loop = event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(coroutine)
    try:
        return loop.run_until_complete(task)
    finally:
        # An interrupted cell must not carry on during a later one.
        if task.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)


def plain_runner() -> Callable[[str], str | None]:
    """Runs cells with the standard library alone."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    scope = vars(module)
    scope["__builtins__"] = builtins
    count = 0

    def execute(tree: ast.Module | ast.Expression, name: str, mode: str) -> Any:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        result = eval(code, scope)
        is_coroutine = code.co_flags & 0x80  # inspect.CO_COROUTINE, without the costly import
        return run_coroutine(result) if is_coroutine else result

    def run(source: str) -> str | None:
        nonlocal count
        count += 1
        name = f"<cell-{count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            execute(tree, name, "exec")
            return None
        tree.body.pop()
        execute(tree, name, "exec")
        value = execute(ast.Expression(last.value), name, "eval")
        if value is None:
            return None
        scope["_"] = value
        return repr(value)

    return run


def ipython_runner() -> Callable[[str], str | None]:
    """Runs cells in IPython, which adds magics, shell escapes and its way of showing values."""
    shells: Any = importlib.import_module("IPython.core.interactiveshell")
    values: list[str] = []
    errors: list[BaseException] = []

    def show_value(hook: Any, value: object = None) -> None:
        if value is not None and not hook.quiet():
            shell.user_ns["_"] = value
            values[:] = [shell.display_formatter.formatters["text/plain"](value)]

    def keep_error(*_: object, **__: object) -> None:
        error = sys.exc_info()[1]
        if error is not None:
            errors[:] = [error]

    overrides = {
        "showtraceback": keep_error,
        "showsyntaxerror": keep_error,
        "showindentationerror": keep_error,
        "system": shells.InteractiveShell.system_raw,
        "ask_exit": lambda _: sys.exit(),
        "enable_gui": lambda *_: None,
    }
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    shell_class: Any = type("Shell", (shells.InteractiveShell,), overrides)
    shell: Any = shell_class.instance(
        config=config,
        colors="nocolor",
        ipython_dir=os.path.dirname(__file__),
        displayhook_class=type("Hook", (shells.DisplayHook,), {"__call__": show_value}),
    )
    shell.loop_runner = run_coroutine
    shell.display_formatter.active_types = ["text/plain"]
    warnings.filterwarnings("ignore", "To exit: use")

    def run(source: str) -> str | None:
        try:
            result = shell.run_cell(source, store_history=True)
            for error in (result.error_before_exec, result.error_in_exec, *errors):
                if error is not None:
                    raise error
            return values[0] if values else None
        finally:
            values.clear()
            errors.clear()

    return run


def clip(text: str, limit: int) -> str:
    """Bounds the text, keeping both ends, and makes it valid Unicode."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> dict[str, str]:
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if frame.filename != __file__]
    # What comes before the cell's own frame is the machinery that ran it.
    while frames and not frames[0].filename.startswith(("<cell-", "<ipython-input-")):
        del frames[0]
    report.stack[:] = frames
    try:
        value = str(error)
    except Exception:
        value = "<unprintable>"
    return {
        "name": clip(type(error).__name__, 1000),
        "value": clip(value, MAX_ERROR),
        "traceback": clip("".join(report.format()), MAX_ERROR),
    }


def output_flusher() -> Callable[[], None]:
    """Returns a function that empties Python's output buffers and the C library's."""
    try:
        import ctypes

        flush_c = ctypes.CDLL(None).fflush
    except (ImportError, OSError, AttributeError):
        flush_c = None

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            # A cell may have closed or replaced any of them.
            with contextlib.suppress(Exception):
                if stream is not None:
                    stream.flush()
        if flush_c is not None:
            flush_c(None)

    return flush


class Service:
    """The loop that takes cells and answers with their outcomes."""

    def __init__(self) -> None:
        self.requests = os.fdopen(os.dup(0), "rb")
        self.answers = os.fdopen(os.dup(0), "wb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        stdout: Any = sys.stdout
        stdout.reconfigure(line_buffering=True)
        sys.argv = [""]
        self.flush = output_flusher()
        self.generators = Generators()
        try:
            self.run = ipython_runner()
        except ImportError:
            self.run = plain_runner()
        # Only now, so that no file in the working folder can shadow a module needed above.
        sys.path[0] = ""
        self.interruptible = False
        signal.signal(signal.SIGINT, self.interrupt)
        signal.signal(RESEED_SIGNAL, self.generators.reseed)

    def interrupt(self, *_: object) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def evaluate(self, code: str) -> dict[str, object]:
        try:
            try:
                self.interruptible = True
                value = self.run(code)
            finally:
                self.interruptible = False
        except BaseException as error:
            return {"error": describe(error)}
        return {"value": None if value is None else clip(value, MAX_VALUE)}

    def answer(self, evaluation: dict[str, object]) -> None:
        outcome = {"evaluation": evaluation, "threads": len(sys._current_frames()) > 1}
        payload = json.dumps(outcome, ensure_ascii=False).encode()
        self.answers.write(HEADER.pack(0, len(payload)) + payload)
        self.answers.flush()

    def serve(self) -> None:
        pid = os.getpid()
        self.answer({})
        while header := self.requests.read(HEADER.size):
            cell = json.loads(self.requests.read(HEADER.unpack(header)[1]))
            if cell["reseed"]:
                self.generators.reseed()
            evaluation = self.evaluate(cell["code"])
            self.flush()
            if os.getpid() != pid:
                # The child of an os.fork() in the cell must not answer too.
                os._exit(int("error" in evaluation))
            self.answer(evaluation)


if __name__ == "__main__":
    Service().serve()
