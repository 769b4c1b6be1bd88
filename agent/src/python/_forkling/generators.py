"""Keeps forks from drawing the same random numbers."""

from __future__ import annotations

import _thread
import functools
import os
import random
import signal
import struct
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from .imports import after_import

RESEED_SIGNAL = signal.SIGURG


class Generators:
    """Reseeds the global random generators after a fork, unless the user seeded them."""

    def __init__(self) -> None:
        self.chosen: set[str] = set()
        self.seeders: dict[str, Callable[..., Any]] = {}
        self.watch(random)
        after_import("numpy.random", self.watch)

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
