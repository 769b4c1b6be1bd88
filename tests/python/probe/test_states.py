"""Sandboxes, checkpoints, `map` and the tree, in both forms."""

import asyncio
import inspect
import json
import signal
import subprocess
import sys
import threading

import pytest

import forkling
from forkling import aio


def test_blocks_remove_what_they_made_and_nothing_else(client, sandbox):
    with sandbox.fork() as fork, fork.checkpoint():
        outlives = fork.checkpoint("outlives")
    with client.create("probe", memory_mib=128, name="start"), client.checkpoint("outlives"):
        pass
    with pytest.raises(ZeroDivisionError), forkling.scratch(client) as own:
        made = own.create("probe", memory_mib=128)
        kept = made.checkpoint().forks(2)[1].keep()
        own.sandbox("start").checkpoint()
        raise ZeroDivisionError
    assert [node.id for node in client.tree()] == [sandbox.id, outlives.id, kept.id]


def test_mistakes_are_named(client, sandbox, monkeypatch):
    for reference in ("nobody", "", "..", "a/b?c"):
        with pytest.raises(forkling.NotFound):
            client.sandbox(reference)
    with pytest.raises(TypeError, match="no option 'memory'"):
        client.create("probe", memory=1)
    with pytest.raises(ValueError, match="finite"):
        sandbox.annotate(score=float("nan"))
    with pytest.raises(ValueError, match="in the clear"):
        forkling.Client("http://example.test", "key")
    with pytest.raises(forkling.ForklingError, match="send a key"):
        forkling.Client(key="wrong").sandboxes()
    with (
        monkeypatch.context() as patch,
        pytest.raises(forkling.ForklingError, match="cannot find the program"),
    ):
        patch.setenv("FORKLING_PROGRAM", "no-such-program")
        forkling.Client().sandboxes()


def test_a_key_sees_its_own_project_and_waits_out_its_rate(client, sandbox, cli):
    cli("project", "create", "other", "--rate", "2")
    other = forkling.Client(cli("start"), cli("key", "create", "theirs", "--project", "other"))
    assert [other.sandboxes() for _ in range(6)] == [[]] * 6
    assert client.sandboxes() == [sandbox]


def test_map_is_bounded_and_survives_a_failed_branch(client, sandbox, capsys):
    three, seen = threading.Barrier(3), []

    def work(fork, item):
        three.wait()
        seen.append(len(client.sandboxes()))
        three.wait()
        return fork.checkpoint(score=12 // item) if item < 2 else item

    branches = sandbox.map(work, range(6), parallel=3, progress=True)
    assert [branch.value for branch in branches[2:]] == [2, 3, 4, 5] and max(seen) == 4
    with pytest.raises(ZeroDivisionError):
        branches[0].result()
    assert "6/6" in (bar := capsys.readouterr().err) and "1 failed" in bar
    assert [node.id for node in client.tree()] == [sandbox.id, branches[1].result().id]


FORKING = """
import forkling, signal
# A shell that runs the tests in the background has them ignore it.
signal.signal(signal.SIGINT, signal.default_int_handler)
with forkling.scratch() as client:
    sandbox = client.create("probe", memory_mib=128)
    def work(fork, item):
        print(flush=True)
        while True:
            fork.checkpoint()
    {}
"""


@pytest.mark.parametrize("work", ["sandbox.map(work, range(9), parallel=3)", "work(sandbox, 0)"])
def test_ctrl_c_leaves_nothing(client, work, eventually):
    with subprocess.Popen([sys.executable, "-c", FORKING.format(work)], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        eventually(lambda: len(client.tree()) > 8)
        program.send_signal(signal.SIGINT)
    assert program.returncode == -signal.SIGINT and not client.tree()


def test_a_killed_map_leaves_only_its_source(client, sandbox, eventually):
    code = (
        "import forkling, os; forkling.Client().sandbox('start').map(lambda *_: os.kill(os.getpid(), 9), [1])"
    )
    assert subprocess.call([sys.executable, "-c", code]) == -signal.SIGKILL
    eventually(lambda: len(client.tree()) == 1)


async def test_the_asyncio_form_has_every_call_and_cleans_up_when_cancelled():
    for name in aio.__all__:
        ours, theirs = getattr(aio, name), getattr(forkling, name)
        calls = [(ours, theirs)]
        if inspect.isclass(ours):
            calls = [(getattr(ours, each), getattr(theirs, each)) for each in dir(theirs) if each[0] != "_"]
        for pair in calls:
            assert len({tuple(inspect.signature(call).parameters) for call in pair}) == 1, pair

    async with aio.scratch() as client:
        sandbox = await client.create("probe", memory_mib=128)
        begun, ended = asyncio.Barrier(3), []

        async def hang(fork, item):
            try:
                await begun.wait()
                await asyncio.Event().wait()
            finally:
                ended.append((await fork.info())["state"])

        mapping = asyncio.create_task(sandbox.map(hang, range(5), parallel=2))
        await begun.wait()
        forking = asyncio.create_task(sandbox.forks(5))
        await asyncio.sleep(0)
        for task in (mapping, forking):
            task.cancel()
        for task in (mapping, forking):
            with pytest.raises(asyncio.CancelledError):
                await task
        assert ended == ["running"] * 2 and len(await client.tree()) == 1

        async def apply(fork, action):
            await fork.annotate(labels={"n": str(action)})

        async def score(fork):
            return int((await fork.info())["settings"]["metadata"]["n"])

        found = await aio.beam_search(sandbox, lambda node: [1, 3, 2], score, apply=apply, width=1, depth=1)
        assert found.best.path == (3,) and (await found.checkpoint.info())["settings"]["score"] == 3
    assert not await client.tree()


def test_labels_and_scores_are_filtered_shown_and_durable(client, sandbox, cli, kill_daemon):
    first = sandbox.checkpoint("first", labels={"action": "<b>\x1b"}, score=-1.5, output="é" * 20_000)
    fork = first.fork(labels={"action": None, "side": "left"})
    cli("checkpoint", fork.id, "--name", "second", "--score", "7", "-l", "kind=good")
    cli("set", "second", "--unlabel", "side", "--score", "-2")
    cli("set", "start", "-l", "owner=me")
    first.annotate(score=4)
    kill_daemon()

    assert [(node.score, node.labels) for node in client.tree()] == [
        (None, {"owner": "me"}),
        (4, {"action": "<b>\x1b"}),
        (None, {"side": "left"}),
        (-2, {"kind": "good"}),
    ]
    assert first.info()["settings"]["output"] == "é" * 8192 and "output" not in fork.info()["settings"]
    assert [len(client.tree(**wanted)) for wanted in ({"best": 1}, {"min_score": -2}, {"min_score": 5})] == [
        2,
        4,
        0,
    ]
    assert (
        len(sandbox.tree(labels={"side": None}))
        == 3
        == len(json.loads(cli("tree", "-l", "side=left", "--json")))
    )
    assert cli("tree", "--best", "1").splitlines()[-1].split()[-2:] == ["4", r"action=<b>\u{1b}"]
    sandbox.annotate(score=14 / 15)
    assert client.tree().nodes[0].score == 14 / 15
    sandbox.rollback(first)
    assert client.tree().nodes[0].score is None
    tree = client.tree()
    assert tree.best.name == "first" and r"score 4  <b>\x1b" in repr(tree)
    assert "&lt;b&gt;" in tree._repr_html_() and tree._repr_html_().count("<rect") == 4
