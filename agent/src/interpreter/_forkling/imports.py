"""Adapts a library at its import, before anyone can hold on to its functions."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

Adapter = Callable[[types.ModuleType], None]


class Finder:
    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}
        self.finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.adapters or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.discard(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self.adapters[name](module)

            loader.exec_module = execute_and_adapt
        return spec


finder = Finder()
sys.meta_path.insert(0, finder)


def after_import(name: str, adapt: Adapter) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        finder.adapters[name] = adapt
