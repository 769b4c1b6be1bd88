"""Searches with the Python package, again and again from one sandbox, until its standard input ends."""

import select
import sys

import forkling

STEPS = ["+ 1", "* 3"]


def expected(start, path):
    for step in path:
        start = start + 1 if step == "+ 1" else start * 3
    return start


def read(sandbox):
    return int(sandbox.read_text("/dev/shm/n"))


with forkling.scratch() as client:
    sandbox = client.create("base")
    rounds = 0
    is_last = False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], 0)[0])
        rounds += 1
        start = rounds + 1
        # The file is in the guest's memory.
        sandbox.write("/dev/shm/n", str(start))
        goal = expected(start, ["* 3", "+ 1"])
        found = forkling.beam_search(
            sandbox,
            expand=lambda node: STEPS,
            apply=lambda fork, step: fork.run(f"n=$(cat /dev/shm/n); echo $((n {step})) >/dev/shm/n"),
            score=lambda fork, goal=goal: -abs(read(fork) - goal),
            width=1,
            depth=2,
            parallel=2,
            progress=False,
        )
        # A step that fails is only logged, so each is counted and checked.
        steps = [node for node in found.nodes if node.path]
        assert [node.score for node in steps] == [-abs(expected(start, node.path) - goal) for node in steps]
        assert len(steps) == 4
        assert read(sandbox) == start
        sandbox.rollback(found.checkpoint)
        assert read(sandbox) == goal
        print(rounds, flush=True)
