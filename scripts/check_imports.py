"""Fails if the modules of a crate import each other in a circle, or against the order in its overview.

An import counts against the module that defines the item, not one that re-exports it. At each level of a
crate, a folder counts as one module, and so does the code in its parent's own file. Tests are left out.

If a crate's overview has a "# Layout" table, each module must be there, and may use only those below it.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

Name = tuple[str, ...]

NOT_CODE = re.compile(r'//[^\n]*|r(#*)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.DOTALL)
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.DOTALL | re.MULTILINE)
CHILD = re.compile(r"^(?:pub\S* )?mod (\w+);", re.MULTILINE)
USE = re.compile(r"(pub\S* )?\buse ([\w:][^;]*);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
LAYOUT_ROW = re.compile(r"^//! \| `(\w+)` \|", re.MULTILINE)


@dataclass
class Module:
    """One source file."""

    children: set[str]
    imported: dict[str, Name] = field(default_factory=dict)
    """The path that each name in a `use` stands for."""
    used: list[Name] = field(default_factory=list)


def expand(tree: str) -> list[str]:
    """Turns `a::{b, c::{d, e}}` into `a::b`, `a::c::d` and `a::c::e`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        members = [group[1] + member.strip() for member in group[2].split(",") if member.strip()]
        tree = tree[: group.start()] + ",".join(members) + tree[group.end() :]
    return tree.split(",")


def read(file: Path, name: Name, crate: dict[Name, Module]) -> None:
    """Adds the module in `file`, and those that it declares, to `crate`."""
    code = TEST_MODULE.sub("", NOT_CODE.sub("", file.read_text(encoding="utf-8")))
    module = crate[name] = Module(set(CHILD.findall(code)))
    rest = USE.sub("", code)
    for visibility, tree in USE.findall(code):
        for entry in expand(tree):
            target, _, alias = entry.partition(" as ")
            path = tuple(target.removesuffix("::self").split("::"))
            module.imported[alias or path[-1]] = path
            if not visibility or re.search(rf"\b{re.escape(alias or path[-1])}\b", CHILD.sub("", rest)):
                module.used.append(path)
    module.used += [tuple(path.split("::")) for path in PATH.findall(rest)]
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for child in module.children:
        for candidate in (folder / f"{child}.rs", folder / child / "mod.rs"):
            if candidate.exists():
                read(candidate, (*name, child), crate)


def definer(crate: dict[Name, Module], start: Name, path: Name) -> Name | None:
    """The module that defines `path` as `start` sees it, or `None` if another crate does."""
    here = start
    for index, segment in enumerate(path):
        if segment == "crate":
            here = ()
        elif segment == "super":
            here = here[:-1]
        elif (*here, segment) in crate:
            here = (*here, segment)
        elif (target := crate[here].imported.get(segment)) and target[0] != segment:
            return definer(crate, here, target + path[index + 1 :])
        elif segment != "self":
            return here if index > 0 else None
    return here


def edges(crate: dict[Name, Module]) -> dict[Name, dict[Name, str]]:
    """What each module uses among its siblings and its parent, with one example of each."""
    graph: dict[Name, dict[Name, str]] = defaultdict(dict)
    for user, module in crate.items():
        for path in module.used:
            used = definer(crate, user, path)
            if used is None or used == user:
                continue
            shared = next(
                (i for i, pair in enumerate(zip(user, used, strict=False)) if pair[0] != pair[1]), None
            )
            depth = (min(len(user), len(used)) if shared is None else shared) + 1
            # The mark tells a parent's own file from its whole folder.
            source, target = (name[:depth] if len(name) >= depth else (*name, "") for name in (user, used))
            graph[source][target] = f"{'::'.join(user) or 'the root'} uses {'::'.join(path)}"
    return graph


def faults(root: Path) -> Iterator[str]:
    """What is wrong in the crate whose root is that file."""
    crate: dict[Name, Module] = {}
    read(root, (), crate)
    graph = edges(crate)
    order = LAYOUT_ROW.findall(root.read_text(encoding="utf-8").partition("# Layout")[2])
    if order:
        yield from (f"the layout lacks `{child}`" for child in sorted(crate[()].children - set(order)))
    for place, upper in enumerate(order):
        for lower in order[place + 1 :]:
            if example := graph[(lower,)].get((upper,)):
                yield f"against the layout: {example}"
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            steps = [graph[user].pop(used) for user, used in pairwise(circle)]
            yield "a circle: " + "; ".join(steps)
        else:
            return


def main() -> int:
    """Checks the crates whose root files are the arguments."""
    found = [f"{root}: {fault}" for root in sys.argv[1:] for fault in faults(Path(root))]
    for line in found:
        print(line)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
