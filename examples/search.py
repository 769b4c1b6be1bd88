"""A search that needs no model: finds the patches that make a repository's tests pass.

From a warm sandbox it tries every candidate in a fork of its own, goes deeper from the fork that fails
the fewest tests, and prints the tree and the winning diff. It needs `forkling` on the path:

    python examples/search.py
"""

import heapq
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPOSITORY = {
    "stats.py": """\
def median(values):
    ordered = list(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle] + ordered[middle]) / 2
""",
    "test_stats.py": """\
from stats import median

cases = [([1, 2, 3], 2), ([3, 1, 2], 2), ([9, 1, 5], 5), ([1, 2, 3, 4], 2.5)]
print(sum(median(values) != expected for values, expected in cases), "failed")
""",
}
# Each is a script for sed. No single one is enough.
CANDIDATES = {
    "sort": "s/list(values)/sorted(values)/",
    "round-up": "s|len(ordered) // 2|(len(ordered) + 1) // 2|",
    "left-neighbour": r"s/(ordered\[middle\] +/(ordered[middle - 1] +/",
}


def forkling(*arguments: str) -> str:
    return subprocess.check_output(["forkling", *arguments], text=True).rstrip()


def failures(sandbox: str, first: str = "true") -> int:
    """Runs a command and then the tests. Tests that crash count as the worst."""
    report = forkling(
        "exec", "-w", "/repo", sandbox, "--", "sh", "-c", f"{first}; python3 -B test_stats.py; true"
    )
    found = re.search(r"(\d+) failed", report)
    return int(found[1]) if found else sys.maxsize


def attempt(parent: str, patches: tuple[str, ...]) -> tuple[int, tuple[str, ...], str]:
    """Applies the last of the patches in a fork, and keeps only a checkpoint of the result."""
    fork = forkling("fork", parent)
    score = failures(fork, f"sed -i '{CANDIDATES[patches[-1]]}' stats.py")
    checkpoint = forkling("checkpoint", fork, "--name", f"{fork[:4]}.{patches[-1]}.{score}-failed")
    forkling("rm", fork)
    return score, patches, checkpoint


def search(start: str, score: int) -> str | None:
    frontier: list[tuple[int, tuple[str, ...], str]] = [(score, (), start)]
    with ThreadPoolExecutor(4) as pool:
        while frontier:
            score, patches, checkpoint = heapq.heappop(frontier)
            if score == 0:
                return checkpoint
            deeper = [(*patches, name) for name in CANDIDATES if name not in patches]
            for result in pool.map(attempt, [checkpoint] * len(deeper), deeper):
                heapq.heappush(frontier, result)
    return None


def main() -> int:
    sandbox = forkling("create", "-t", "base")
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in REPOSITORY.items():
                Path(folder, name).write_text(text)
            forkling("cp", folder, f"{sandbox}:/repo")
        score = failures(sandbox)
        start = forkling("checkpoint", sandbox)
        winner = search(start, score)
        print(forkling("tree", sandbox), end="\n\n")
        print(forkling("diff", "--patch", start, winner, "/repo") if winner else "no patches pass the tests")
        return 0 if winner else 1
    finally:
        forkling("rm", "--tree", sandbox)


if __name__ == "__main__":
    sys.exit(main())
