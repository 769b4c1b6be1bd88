"""Best-of-N, beam search and Monte Carlo tree search.

Each starts from a sandbox or a checkpoint, and takes three functions, which it calls on several threads:

- `expand(node)` gives the actions to try from a node;
- `apply(sandbox, action)` takes one in a fork of that node. By default it is run as a command;
- `score(sandbox)` says how good the result is. Higher is better. What it changes in the fork is not kept.

If `apply` or `score` raises an exception, that step has failed, and the search goes on.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Unpack

from ._search import (
    Apply,
    Budget,
    Expand,
    Move,
    Node,
    Outcome,
    Score,
    Search,
    SearchOptions,
    run_command,
    run_search,
)
from ._states import Checkpoint, State


def _check_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")


def best_of_n(
    start: State,
    expand: Expand,
    score: Score,
    *,
    n: int,
    apply: Apply = run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    """Tries the first `n` actions from the start."""
    _check_positive(n=n)

    def algorithm(search: Search) -> None:
        [actions] = search.actions([search.root], n)
        # In parts, so that the losers among many do not fill the disk.
        part = 16 * search.round_size
        for first in range(0, len(actions), part):
            search.drop(search.step([(search.root, action) for action in actions[first : first + part]]))

    return run_search(algorithm, {"name": "best_of_n", "n": n}, start, (expand, score, apply), options)


def beam_search(
    start: State,
    expand: Expand,
    score: Score,
    *,
    width: int,
    depth: int,
    apply: Apply = run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    """Tries every action from the `width` best nodes of each level, for at most `depth` levels."""
    _check_positive(width=width, depth=depth)

    def algorithm(search: Search) -> None:
        beam = [search.root]
        while beam and beam[0].depth < depth:
            expanded = zip(beam, search.actions(beam), strict=True)
            level = search.step([(node, action) for node, actions in expanded for action in actions])
            ranked = sorted((node for node in level if node.error is None), key=lambda node: -node.score)
            search.drop(beam + ranked[width:])
            beam = ranked[:width]

    method = {"name": "beam_search", "width": width, "depth": depth}
    return run_search(algorithm, method, start, (expand, score, apply), options)


@dataclass(eq=False)
class _Visits:
    """What Monte Carlo tree search knows of a node."""

    node: Node
    parent: _Visits | None
    # None until it is expanded.
    untried: deque[Any] | None = None
    # Those that have something left to try.
    children: list[_Visits] = field(default_factory=list)
    # The steps at and below it, planned and failed ones too; and of those, the ones that have a score.
    visits: int = 0
    scored: int = 0
    total: float = 0.0

    def upwards(self) -> list[_Visits]:
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path


class _MonteCarlo:
    """UCT. A round plans several steps, and counts each as a visit at once, so the next goes elsewhere."""

    def __init__(self, search: Search, depth: int | None, exploration: float) -> None:
        self.search, self.depth, self.exploration = search, depth, exploration
        self.root = _Visits(search.root, None)
        self.low, self.high = math.inf, -math.inf

    def bound(self, child: _Visits, parent: _Visits) -> float:
        """Scores are scaled to the range seen, and a step without one counts as the worst."""
        span = self.high - self.low
        gain = (child.total - child.scored * self.low) / span if span > 0 else 0.0
        return gain / child.visits + self.exploration * math.sqrt(math.log(parent.visits) / child.visits)

    def select(self, spent: set[_Visits]) -> _Visits | None:
        """A node with an untried action. Those that turn out to have none at or below them join `spent`."""
        at: _Visits | None = self.root
        while at is not None:
            if at.untried is None:
                is_leaf = self.depth is not None and at.node.depth >= self.depth
                at.untried = deque([] if is_leaf else self.search.actions([at.node])[0])
            if at.untried:
                return at
            parent = at
            open_children = [child for child in at.children if child not in spent]
            at = max(open_children, key=lambda child: self.bound(child, parent), default=parent.parent)
            if not open_children:
                spent.add(parent)
        return None

    def play_round(self) -> bool:
        spent: set[_Visits] = set()
        chosen: dict[Node, _Visits] = {}
        moves: list[Move] = []
        while len(moves) < self.search.round_size and (at := self.select(spent)) and at.untried:
            chosen[at.node] = at
            moves.append((at.node, at.untried.popleft()))
            for each in at.upwards():
                each.visits += 1
        nodes = self.search.step(moves)
        for node in nodes:
            if node.error is None and node.parent is not None:
                child = _Visits(node, chosen[node.parent], visits=1)
                chosen[node.parent].children.append(child)
                self.low, self.high = min(self.low, node.score), max(self.high, node.score)
                for each in child.upwards():
                    each.scored += 1
                    each.total += node.score
        closed = []
        for each in sorted(spent, key=lambda each: -each.node.depth):
            if not each.children and each.parent is not None:
                each.parent.children.remove(each)
                closed.append(each.node)
        self.search.drop(closed)
        return bool(nodes)


def mcts(
    start: State,
    expand: Expand,
    score: Score,
    *,
    depth: int | None = None,
    exploration: float = math.sqrt(2),
    apply: Apply = run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    """Monte Carlo tree search. `score` may play a random game to its end, since its changes are not kept."""
    _check_positive(depth=depth)
    if depth is None and options.get("budget", Budget()) == Budget() and options.get("goal") is None:
        raise ValueError("the search would never end; give it a budget, a depth or a goal")

    def algorithm(search: Search) -> None:
        game = _MonteCarlo(search, depth, exploration)
        while game.play_round():
            pass

    method = {"name": "mcts", "depth": depth, "exploration": exploration}
    return run_search(algorithm, method, start, (expand, score, apply), options)
