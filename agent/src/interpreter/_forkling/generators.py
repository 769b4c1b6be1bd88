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
import weakref
from collections.abc import Callable
from typing import Any

from .imports import after_import

RESEED_SIGNAL = signal.SIGURG
# As a signal handler, a reseed may have interrupted the very code that holds a generator's lock.
LOCK_WAIT = 0.05


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(32), "little")


def replace(owner: Any, name: str, after: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
    """Has a function call `after` with its result and its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        after(result, args, kwargs)
        return result

    if isinstance(owner, types.ModuleType):
        # Pickle finds a function by these two.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


def is_seeded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = args[0] if args else next((v for k, v in kwargs.items() if k != "version"), None)
    return given is not None


class RandomObjects:
    """The instances of `random.Random` that nobody has given a seed or a state."""

    def __init__(self) -> None:
        self.unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
        self.seed = random.Random.seed
        replace(random.Random, "seed", self.note)
        replace(random.Random, "setstate", self.note)

    def note(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_seeded(args[1:], kwargs):
            self.unseeded.pop(id(args[0]), None)
        else:
            self.unseeded[id(args[0])] = args[0]

    def reseed(self) -> None:
        for reference in self.unseeded.valuerefs():
            if (generator := reference()) is not None:
                self.seed(generator, fresh_seed())


class NumpyObjects:
    """The generators that `default_rng()` made without a seed.

    They allow no weak reference. Each is held with its stream's increment, which changes only if its state
    is set.
    """

    def __init__(self) -> None:
        self.unseeded: list[tuple[Any, int]] = []
        self.prune_at = 64

    def note(self, generator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_seeded(args, kwargs):
            return
        if len(self.unseeded) >= self.prune_at:
            # The pair holds one reference, and the call another.
            self.unseeded = [pair for pair in self.unseeded if sys.getrefcount(pair[0]) > 2]
            self.prune_at = 64 + 2 * len(self.unseeded)
        bits = generator.bit_generator
        self.unseeded.append((bits, bits.state["state"]["inc"]))

    def reseed(self) -> bool:
        """Returns whether none was in use."""
        is_complete = True
        for index, (bits, increment) in enumerate(self.unseeded):
            if not is_free(bits.lock):
                is_complete = False
            elif bits.state["state"]["inc"] == increment:
                bits.state = type(bits)(fresh_seed()).state
                self.unseeded[index] = (bits, bits.state["state"]["inc"])
        return is_complete


def is_free(lock: Any) -> bool:
    if not lock.acquire(timeout=LOCK_WAIT):
        return False
    lock.release()
    return True


class Generators:
    """Reseeds the random generators after a fork, unless the user seeded them."""

    def __init__(self) -> None:
        self.chosen: set[str] = set()
        self.seeders: dict[str, Callable[..., Any]] = {}
        self.random_objects = RandomObjects()
        self.numpy_objects = NumpyObjects()
        self.watch_global(random)
        after_import("numpy.random", self.watch_numpy)

    def watch_numpy(self, module: types.ModuleType) -> None:
        self.watch_global(module)
        if hasattr(module, "default_rng"):
            replace(module, "default_rng", self.numpy_objects.note)

    def watch_global(self, module: types.ModuleType) -> None:
        def note(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_seeded(args, kwargs):
                self.chosen.add(module.__name__)
            else:
                self.chosen.discard(module.__name__)

        self.seeders[module.__name__] = module.seed
        for name in ("seed", "setstate", "set_state", "set_bit_generator"):
            if hasattr(module, name):
                replace(module, name, note)

    def reseed(self, *_: object) -> None:
        if "random" not in self.chosen:
            self.seeders["random"](fresh_seed())
        self.random_objects.reseed()
        # An image's OpenSSL may not load the agent's provider.
        if "_ssl" in sys.modules:
            sys.modules["_ssl"].RAND_add(os.urandom(32), 32.0)
        is_complete = self.numpy_objects.reseed()
        if "numpy.random" in self.seeders and "numpy.random" not in self.chosen:
            if is_free(sys.modules["numpy.random"].mtrand._rand._bit_generator.lock):
                self.seeders["numpy.random"](struct.unpack("8I", os.urandom(32)))
            else:
                is_complete = False
        if not is_complete:
            _thread.start_new_thread(self.retry, ())

    @staticmethod
    def retry() -> None:
        time.sleep(LOCK_WAIT)
        os.kill(os.getpid(), RESEED_SIGNAL)
