"""The three searches. A probe runs no code, so a state's digits are in a label, which forks inherit."""

import os
import signal
import subprocess
import sys

import pytest

import forkling

TASK = """
import forkling

TARGET = "2102"

def digits(sandbox):
    return sandbox.info()["settings"]["metadata"].get("digits", "")

def expand(node):
    return range(3)

def apply(sandbox, digit):
    sandbox.annotate(labels={"digits": digits(sandbox) + str(digit)})
    return f"chose {digit}"

def score(sandbox):
    found = digits(sandbox)
    sandbox.annotate(labels={"digits": "spoilt by the score"})
    if found == "0":
        raise RuntimeError("no way")
    return sum(1 if a == b else -0.5 for a, b in zip(found, TARGET))

def search(method, start, apply=apply, **options):
    settings = {"best_of_n": {"n": 3}, "beam_search": {"width": 2, "depth": 4}}
    settings["mcts"] = {"depth": 4, "goal": 4, "exploration": 0.3}
    options = {"parallel": 2, **settings[method], **options}
    return getattr(forkling, method)(start, expand, score, apply=apply, **options)
"""
task = {}
exec(TASK, task)
search = task["search"]
ANSWERS = {"best_of_n": (2,), "beam_search": (2, 1, 0, 2), "mcts": (2, 1, 0, 2)}


def check_only_the_best_path_is_left(client, found):
    path = [node.id for node in found.best.lineage()][::-1]
    assert [node.id for node in client.tree() if node.name != "start"] == path


@pytest.mark.parametrize("method", ANSWERS)
def test_it_finds_the_best_and_prunes_the_rest(client, sandbox, method):
    found = search(method, sandbox)
    assert found.best.path == ANSWERS[method] and len(found.nodes) < 40
    assert [node.error for node in found.nodes if node.error] == ["RuntimeError: no way"]
    settings = found.checkpoint.info()["settings"]
    assert (settings["score"], settings["output"]) == (len(ANSWERS[method]), "chose 2")
    assert settings["metadata"]["digits"] == "".join(map(str, ANSWERS[method]))
    check_only_the_best_path_is_left(client, found)


def test_losers_go_while_it_runs_unless_they_are_to_stay(client, sandbox):
    counts = []

    def apply(fork, digit):
        counts.append(len(client.checkpoints()))
        return task["apply"](fork, digit)

    search("beam_search", sandbox, apply, width=1)
    assert max(counts) <= 1 + 3 + 2
    assert len(search("beam_search", sandbox, prune=False).start.tree()) == 1 + 2 + 6 * 3


def test_budgets_end_it(client, sandbox):
    assert len(search("mcts", sandbox, budget=forkling.Budget(steps=5)).nodes) == 5

    def stall(fork, digit):
        while digit == 1:
            fork.fork().remove()
        return task["apply"](fork, digit)

    found = search("best_of_n", sandbox, stall, parallel=3, budget=forkling.Budget(seconds=5))
    assert [node.action for node in found.nodes] == [0, 2] and client.sandboxes() == [sandbox]


def test_an_error_in_expand_keeps_the_best_and_what_the_user_made(client, sandbox):
    own = []

    def apply(fork, digit):
        own.append(fork.fork().id)
        return task["apply"](fork, digit)

    with pytest.raises(ZeroDivisionError) as raised:
        forkling.beam_search(
            sandbox, lambda node: [1, 2 // (1 - node.depth)], task["score"], apply=apply, width=2, depth=3
        )
    best = client.tree().best
    assert best.score == 1 and best.id in raised.value.__notes__[0] and len(client.checkpoints()) == 2
    assert {each.id for each in client.sandboxes()} == {sandbox.id, *own}


def test_steps_wait_for_room_in_a_quota(cli):
    cli("project", "create", "small", "--running", "2")
    start = forkling.Client(project="small").create("probe", memory_mib=128)
    assert search("beam_search", start, parallel=4).best.path == ANSWERS["beam_search"]


def test_a_search_that_cannot_work_says_why_and_leaves_nothing(client, sandbox, tmp_path):
    with pytest.raises(forkling.SearchError, match=r"every step failed.*ZeroDivisionError"):
        search("beam_search", sandbox, lambda fork, digit: 1 / 0)
    assert len(client.tree()) == 1
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(forkling.SearchError, match="not the journal"):
        search("mcts", sandbox, journal=notes)
    assert notes.read_text() == "mine"
    search("best_of_n", sandbox, journal=tmp_path / "journal")
    with pytest.raises(forkling.SearchError, match="another search"):
        search("mcts", sandbox, journal=tmp_path / "journal")


KILLED = """
import os, sys, itertools
steps, whole = itertools.count(1), score
def score(sandbox):
    if next(steps) == 4:
        os.kill(os.getpid(), 9)
    return whole(sandbox)
search(sys.argv[1], forkling.Client().sandbox("start"), journal=sys.argv[2])
"""


@pytest.mark.parametrize("method", ["beam_search", "mcts"])
def test_it_goes_on_after_its_client_is_killed(client, sandbox, method, tmp_path):
    whole = search(method, sandbox)
    whole.start.remove_tree()
    journal, kills = tmp_path / "journal", 0
    while code := subprocess.call([sys.executable, "-c", TASK + KILLED, method, journal]):
        assert code == -signal.SIGKILL
        kills += 1
        with open(journal, "a") as file:
            file.write('{"step": 9')
    found = search(method, sandbox, lambda *_: pytest.fail("it took a step again"), journal=journal)
    assert kills > 2 and [node.path for node in found.nodes][:10] == [node.path for node in whole.nodes][:10]
    assert found.best.path == ANSWERS[method]
    check_only_the_best_path_is_left(client, found)


def test_it_goes_on_after_the_daemon_is_killed_or_stopped(client, sandbox, kill_daemon, cli):
    upsets = {"1": kill_daemon, "20": lambda: cli("stop"), "2101": kill_daemon}

    def apply(fork, digit):
        said = task["apply"](fork, digit)
        upsets.pop(task["digits"](fork), os.getpid)()
        return said

    found = search("beam_search", sandbox, apply)
    assert not upsets and found.best.path == ANSWERS["beam_search"]
    assert len(found.nodes) == 21 and sum(node.error is not None for node in found.nodes) == 1
    check_only_the_best_path_is_left(client, found)
