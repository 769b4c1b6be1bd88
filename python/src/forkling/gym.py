"""Gymnasium environments whose `reset` is a rollback. They need `pip install 'forkling[gym]'`."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self, SupportsFloat, TypeVar

import gymnasium
import numpy
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from ._states import Sandbox, State
from ._tasks import run_all

__all__ = ["SandboxEnv", "SandboxVectorEnv"]

Observation = TypeVar("Observation")
Action = TypeVar("Action")
T = TypeVar("T")
Info = dict[str, Any]


class SandboxEnv(gymnasium.Env[Observation, Action], abc.ABC):
    """Every episode begins at `start`, in a fork that `close` removes.

    A subclass sets `observation_space` and `action_space`, and has `observe` and `act`.
    """

    def __init__(self, start: State, *, max_steps: int | None = None) -> None:
        self.max_steps = max_steps
        self._owned = contextlib.ExitStack()
        self.start = self._owned.enter_context(start._instant())
        self._sandbox: Sandbox | None = None
        self._steps = 0

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self._sandbox

    def prepare(self, options: Info) -> None:
        """Called after each rollback. Draw from `self.np_random` to make episodes differ by their seeds."""

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Looks at `self.sandbox`."""

    @abc.abstractmethod
    def act(self, action: Action) -> tuple[SupportsFloat, bool]:
        """Takes the action in `self.sandbox`. Gives the reward, and whether the episode has ended."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        if self._sandbox is None:
            self._sandbox = self._owned.enter_context(self.start.fork()._leased())
        else:
            self._sandbox.rollback(self.start)
        self._steps = 0
        self.prepare(options or {})
        return self.observe(), {}

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, Info]:
        reward, terminated = self.act(action)
        self._steps += 1
        truncated = self.max_steps is not None and self._steps >= self.max_steps
        return self.observe(), reward, bool(terminated), truncated, {}

    def close(self) -> None:
        self._sandbox = None
        self._owned.close()


class SandboxVectorEnv(VectorEnv):
    """Steps `num_envs` environments at once, on threads. One that has ended is reset by the next step."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], num_envs: int) -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, not {num_envs}")
        self.num_envs = num_envs
        self.envs = [make() for _ in range(num_envs)]
        self.metadata = {**self.envs[0].metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._has_ended = [False] * num_envs
        self._observations: list[Any] = [None] * num_envs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _in_each(self, work: Callable[[int], T]) -> list[T]:
        results: dict[int, T] = {}
        run_all(work, range(self.num_envs), self.num_envs, results.__setitem__)
        return [results[place] for place in range(self.num_envs)]

    def _join(self, observations: Sequence[Any], infos: Sequence[Info]) -> tuple[Any, Info]:
        self._observations = list(observations)
        joined: Info = {}
        for place, info in enumerate(infos):
            joined = self._add_info(joined, info, place)
        space = self.single_observation_space
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, observations, batch), joined

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Any, Info]:
        if seed is None or isinstance(seed, int):
            seed = [None if seed is None else seed + place for place in range(self.num_envs)]
        seeds, own = list(seed), dict(options or {})
        mask = own.pop("reset_mask", [True] * self.num_envs)
        if len(seeds) != self.num_envs:
            raise ValueError(f"give one seed, or {self.num_envs}")

        def reset(place: int) -> tuple[Any, Info]:
            if not mask[place]:
                return self._observations[place], {}
            self._has_ended[place] = False
            return self.envs[place].reset(seed=seeds[place], options=own)

        return self._join(*zip(*self._in_each(reset), strict=True))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        each = list(iterate(self.action_space, actions))

        def step(place: int) -> tuple[Any, SupportsFloat, bool, bool, Info]:
            if not self._has_ended[place]:
                return self.envs[place].step(each[place])
            observation, info = self.envs[place].reset()
            return observation, 0.0, False, False, info

        observations, rewards, terminated, truncated, infos = zip(*self._in_each(step), strict=True)
        self._has_ended = [a or b for a, b in zip(terminated, truncated, strict=True)]
        joined, info = self._join(observations, infos)
        return joined, numpy.array(rewards, float), numpy.array(terminated), numpy.array(truncated), info

    def close_extras(self, **_: Any) -> None:
        self._in_each(lambda place: self.envs[place].close())
