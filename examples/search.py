"""Finds the patches that make a repository's tests pass, and prints the tree and the winning diff."""

import forkling

STATS = """def median(values):
    ordered = list(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle] + ordered[middle]) / 2
"""
TESTS = """from stats import median
cases = [([1, 2, 3], 2), ([3, 1, 2], 2), ([9, 1, 5], 5), ([1, 2, 3, 4], 2.5)]
print(sum(median(values) == expected for values, expected in cases))
"""
PATCHES = [  # No single one is enough.
    "sed -i 's/list(values)/sorted(values)/' /repo/stats.py",
    "sed -i 's|len(ordered) // 2|(len(ordered) + 1) // 2|' /repo/stats.py",
    r"sed -i 's/(ordered\[middle\] +/(ordered[middle - 1] +/' /repo/stats.py",
]

with forkling.scratch() as client:
    sandbox = client.create("base")
    sandbox.write("/repo/stats.py", STATS)
    sandbox.write("/repo/test_stats.py", TESTS)
    found = forkling.beam_search(
        sandbox,
        expand=lambda node: [patch for patch in PATCHES if patch not in node.path],
        score=lambda fork: int(fork.run("python3 test_stats.py", cwd="/repo").stdout),
        width=2,
        depth=3,
        goal=4,
    )
    print(sandbox.tree())
    print(found.start.diff(found.best, "/repo", patch=True, relative=True).patch)
