"""The family tree of sandboxes and checkpoints."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict
from urllib.parse import urlencode

from ._diff import printable

# A notebook shows no more nodes than this, and no drawing is indented further than this.
MOST_SHOWN = 500
MOST_INDENT = 24
ROW, COLUMN = 22, 18


class TreeFilter(TypedDict, total=False):
    """The ancestors of what it selects are in the tree too."""

    labels: Mapping[str, str | None]
    """None stands for any value."""
    min_score: float
    best: int
    """Only so many, with the highest scores."""


def label_query(labels: Mapping[str, str | None]) -> list[tuple[str, str]]:
    return [("label", name if value is None else f"{name}={value}") for name, value in labels.items()]


def tree_query(wanted: TreeFilter) -> str:
    others = [(name, str(value)) for name, value in wanted.items() if name != "labels"]
    return "/tree?" + urlencode([("sizes", "false"), *label_query(wanted.get("labels", {})), *others])


@dataclass(frozen=True)
class TreeNode:
    id: str
    kind: Literal["sandbox", "checkpoint"]
    name: str | None
    state: str
    origin: str | None
    """The id of its nearest ancestor."""
    labels: Mapping[str, str]
    score: float | None

    def __str__(self) -> str:
        score = None if self.score is None else f"score {self.score:g}"
        parts = [self.id[:12], self.name, score, self.labels.get("action")]
        return printable("  ".join(part for part in parts if part))


@dataclass(frozen=True, repr=False)
class Tree:
    nodes: Sequence[TreeNode]
    """Oldest first."""

    @classmethod
    def _of(cls, answer: list[dict[str, Any]]) -> Tree:
        return cls([TreeNode(**{name: node[name] for name in TreeNode.__annotations__}) for node in answer])

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[TreeNode]:
        return iter(self.nodes)

    @property
    def best(self) -> TreeNode | None:
        scored = (node for node in self.nodes if node.score is not None)
        return max(scored, key=lambda node: node.score or 0.0, default=None)

    def _rows(self) -> Iterator[tuple[TreeNode, int]]:
        """Each node with its indent, and before its descendants. An only child stays below its parent."""
        known = {node.id for node in self.nodes}
        children: dict[str | None, list[TreeNode]] = defaultdict(list)
        for node in reversed(self.nodes):
            children[node.origin if node.origin in known else None].append(node)
        waiting = [(node, 0) for node in children[None]]
        while waiting:
            node, indent = waiting.pop()
            yield node, indent
            deeper = min(indent + (len(children[node.id]) > 1 or indent == 0), MOST_INDENT)
            waiting += [(child, deeper) for child in children[node.id]]

    def __repr__(self) -> str:
        marks = {"sandbox": "●", "checkpoint": "○"}
        return "\n".join(f"{'  ' * indent}{marks[node.kind]} {node}" for node, indent in self._rows())

    def _repr_html_(self) -> str:
        scores = [node.score for node in self.nodes if node.score is not None]
        low, high = min(scores, default=0), max(scores, default=0)
        places: dict[str | None, tuple[int, int]] = {}
        edges, marks = [], []
        for row, (node, indent) in zip(range(MOST_SHOWN), self._rows(), strict=False):
            x, y = places[node.id] = 10 + indent * COLUMN, 12 + row * ROW
            if node.origin in places:
                edges.append("M{} {}V{}H{}".format(*places[node.origin], y, x))
            share = 1 if node.score is None or high == low else (node.score - low) / (high - low)
            colour = "gray" if node.score is None else f"hsl({270 - 150 * share:.0f} 65% 45%)"
            corner = 6 if node.kind == "checkpoint" else 1
            marks.append(
                f'<rect x="{x - 6}" y="{y - 6}" width="12" height="12" rx="{corner}" fill="{colour}"/>'
            )
            marks.append(
                f'<text x="{x + 12}" y="{y + 4}" fill="currentColor">{html.escape(str(node))}</text>'
            )
        hidden = len(self) - len(places)
        note = f"<p>{hidden} more nodes; filter the tree, or run <code>forkling ui</code>.</p>" * (hidden > 0)
        return (
            f'<svg width="100%" height="{len(places) * ROW + 4}" style="font:12px monospace">'
            f'<path d="{"".join(edges)}" fill="none" stroke="gray"/>{"".join(marks)}</svg>{note}'
        )
