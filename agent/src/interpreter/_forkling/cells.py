"""Runs a cell's source, in IPython or without it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib
import linecache
import os
import sys
import types
import warnings
from collections.abc import Callable, Coroutine
from typing import Any

from . import results
from .channel import channel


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
    vars(builtins)["display"] = results.display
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
        # As in IPython, a cell may be indented as a whole.
        if source.lstrip("\r\n").startswith((" ", "\t")):
            source = importlib.import_module("textwrap").dedent(source)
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
        if channel.in_notebook:
            results.publish(results.formats_of(value), is_main=True)
            return None
        return repr(value)

    return run


def ipython_runner() -> Callable[[str], str | None]:
    """Runs cells in IPython, which adds magics, shell escapes and its way of showing values."""
    shells: Any = importlib.import_module("IPython.core.interactiveshell")
    values: list[str] = []
    errors: list[BaseException] = []

    def show_value(hook: Any, value: object = None) -> None:
        if value is None or hook.quiet():
            return
        shell.user_ns["_"] = value
        if channel.in_notebook:
            results.publish(results.formats_of(value), is_main=True)
        else:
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
        # Figures are shown inline whatever %matplotlib asks for.
        "enable_matplotlib": lambda *_: ("inline", "agg"),
    }
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    shell_class: Any = type("Shell", (shells.InteractiveShell,), overrides)
    shell: Any = shell_class.instance(
        config=config,
        colors="nocolor",
        ipython_dir=os.path.dirname(os.path.dirname(__file__)),
        displayhook_class=type("Hook", (shells.DisplayHook,), {"__call__": show_value}),
    )
    shell.loop_runner = run_coroutine
    results.connect(shell)
    # IPython builds its formatters at their first use. Using them here builds them once, in the template.
    shell.display_formatter.format(0)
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
