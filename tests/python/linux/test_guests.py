"""Commands, code, files and diffs in Linux guests."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy
import pytest
from gymnasium.utils.env_checker import check_env
from IPython.core.formatters import DisplayFormatter

import forkling
from forkling import aio
from forkling.gym import SandboxEnv, SandboxVectorEnv

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_commands_code_and_files_follow_forks_and_rollbacks(sandbox, tmp_path):
    ran = sandbox.run(
        "wc -c; echo $GIVEN $OWN >&2; exit 3", stdin="é" * 70_000, env={"OWN": "now"}, check=False
    )
    assert ran == forkling.Completed(3, "140000\n", "at the start now\n")
    with pytest.raises(forkling.CommandError, match="timed out"):
        sandbox.run(["sleep", "99"], timeout=0.5)
    execution = sandbox.eval("import os; x = [1]; print('said'); os.environ['GIVEN']")
    assert (execution.stdout, execution.text) == ("said\n", "at the start")
    with pytest.raises(forkling.EvalError, match="KeyboardInterrupt"):
        sandbox.eval("while True: pass", timeout=1)
    with pytest.raises(forkling.ForklingError, match="not a plain value"):
        sandbox.value("os")

    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a").write_bytes(b"\0\xff" * 50_000)
    os.link(tmp_path / "deep/a", tmp_path / "b")
    sandbox.upload(tmp_path, "/w")
    sandbox.write("/w/new/é.txt", "one")
    assert [file.path for file in sandbox.files("/w", depth=2) if file.size == 100_000] == [
        "/w/b",
        "/w/deep/a",
    ]
    assert sandbox.read_bytes("/w/b") == b"\0\xff" * 50_000
    with pytest.raises(forkling.NotFound):
        sandbox.read_text("/w/nothing")

    process = sandbox.start("until [ -e /go ]; do sleep 0.2; done; cat /w/new/*")
    before = sandbox.checkpoint()
    assert [b.result() for b in sandbox.map(lambda fork, n: fork.value(f"x.append({n}); x"), [2, 3])] == [
        [1, 2],
        [1, 3],
    ]
    sandbox.eval("x = None")
    process.kill()
    assert process.wait().exit_code == 137
    sandbox.rollback(before)
    sandbox.pause()
    sandbox.write("/go", b"")
    assert (process.wait().stdout, sandbox.value("x")) == ("one", [1])


@pytest.mark.slow
async def test_cancelling_a_task_stops_its_command_and_its_code():
    async with await aio.create("base") as sandbox:
        code = "import time; open('/begun', 'w').close()\nwhile True: time.sleep(0.1)"
        tasks = [asyncio.create_task(call) for call in (sandbox.run("sleep 7002"), sandbox.eval(code))]
        await sandbox.run("until pgrep -fx 'sleep 7002' && [ -e /begun ]; do sleep 0.2; done")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await sandbox.run("while pgrep -fx 'sleep 7002'; do sleep 0.2; done")
        assert await sandbox.value("6 * 7") == 42


def test_a_relative_patch_applies_as_it_is_and_the_best_fork_is_kept(sandbox, client, cli, tmp_path):
    before = r"git init -q; echo '*.o' > .gitignore; seq 9 > moved; echo a > mode; printf '\033\n' > odd"
    subprocess.run(before, shell=True, check=True, cwd=tmp_path)
    sandbox.upload(tmp_path, "/repo")
    start = sandbox.checkpoint()
    change = r"mv moved there; chmod +x mode; ln -s mode link; printf '\0\1' > bin"
    change += "; echo '<b>' >> odd; touch a.o x.y"
    commands = ["--cmd", "touch one", "--cmd", change, "--cmd", f"{change}; touch more; false"]
    table = cli(
        "each", start.id, "-w", "/repo", "--no-diff", "--keep-best", "--score", "ls | wc -l", *commands
    )
    assert re.findall(r"  (\d) +(\S+) +[\d.]+ s", table) == [("0", "4"), ("0", "7"), ("1", "-")], table
    [_, _, best] = sandbox.tree()
    assert best.id in table and best.score == 7

    flags = ["--patch", "--relative", "--gitignore", "--exclude", "*.y"]
    patch = subprocess.check_output(
        [os.environ["FORKLING_PROGRAM"], "diff", *flags, start.id, best.id, "/repo"]
    )
    subprocess.run(["git", "apply"], input=patch, check=True, cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".git", ".gitignore", "bin", "link", "mode", "odd", "there"]
    assert [(tmp_path / name).read_bytes() for name in ("bin", "odd")] == [b"\0\1", b"\x1b\n<b>\n"]
    assert os.access(tmp_path / "link", os.X_OK) and b"rename from moved" in patch

    diff = start.diff(best, "/repo", patch=True, relative=True, gitignore=True, exclude=["*.y"])
    shown, _ = DisplayFormatter().format(diff)
    assert (
        diff.patch.encode() == patch
        and "+&lt;b&gt;" in shown["text/html"]
        and "\x1b" not in shown["text/plain"]
    )
    client.sandbox(best).remove()


@pytest.mark.slow
def test_a_notebook_shows_plots_and_keeps_a_guests_html_in_a_frame(client):
    code = "import pandas; df = pandas.DataFrame({'a': [1, 4]}); display(df); df.plot();"
    sandbox = client.create()
    assert sandbox.value("['é', *range(5000)]") == ["é", *range(5000)]
    table, plot = (execution := sandbox.eval(code)).results
    assert table.formats["data"] == {"a": [1, 4]} and plot.png.startswith(b"\x89PNG")
    page = DisplayFormatter().format(execution)[0]["text/html"]
    assert "<iframe sandbox" in page and "<table" not in page and 'src="data:image/png' in page


class Counter(SandboxEnv):
    observation_space = gymnasium.spaces.Discrete(100)
    action_space = gymnasium.spaces.Discrete(3)

    def prepare(self, options):
        self.sandbox.value(f"n += {self.np_random.integers(2)}")

    def observe(self):
        return numpy.int64(self.sandbox.value("n"))

    def act(self, action):
        return float(action), self.sandbox.value(f"n += {action}; n >= 14")


@pytest.mark.slow
def test_environments_pass_the_checker_and_reset_by_rollback(sandbox):
    sandbox.eval("n = 10")
    with Counter(sandbox, max_steps=9) as env:
        check_env(env, skip_render_check=True)
        first, _ = env.reset(seed=1)
        own = env.sandbox.id
        assert [env.step(2)[2] for _ in range(2)] == [False, True]
        assert (env.reset(seed=1)[0], env.sandbox.id) == (first, own)
    with sandbox.checkpoint() as start, SandboxVectorEnv(lambda: Counter(start), 2) as envs:
        begun, _ = envs.reset(seed=1)
        steps = [envs.step(numpy.array([2, 0])) for _ in range(3)]
        assert begun[0] == first and all(step[0] in envs.observation_space for step in steps)
        assert [step[2].tolist() for step in steps] == [[False, False], [True, False], [False, False]]
        assert steps[2][0][0] <= 11 and steps[2][0][1] == begun[1]
    assert len(sandbox.tree()) == 1


@pytest.mark.slow
def test_a_search_in_memory_goes_on_after_the_daemon_is_killed(sandbox, kill_daemon):
    sandbox.eval("n = 1")
    upsets = [kill_daemon]

    def apply(fork, code):
        if fork.value(f"{code}; n") == 6 and upsets:
            upsets.pop()()

    found = forkling.beam_search(
        sandbox,
        lambda node: ["n += 1", "n *= 3"],
        lambda fork: fork.value("n"),
        apply=apply,
        width=2,
        depth=2,
    )
    assert not upsets and [node.score for node in found.nodes] == [2, 3, 4, 9, 3, 6]
    assert found.checkpoint.fork().value("n") == 9


@pytest.mark.slow
def test_the_examples_find_their_answers(client):
    before = len(client.tree())
    source = (EXAMPLES / "search.py").read_text()
    said = subprocess.check_output([sys.executable, "-c", source], text=True)
    added = [line[5:] for line in said.splitlines() if line.startswith("+    ")]
    assert added == ["ordered = sorted(values)", "return (ordered[middle - 1] + ordered[middle]) / 2"], said
    assert len(source.splitlines()) < 40

    said = subprocess.check_output([sys.executable, EXAMPLES / "beam.py", "2"], text=True)
    print(said)
    assert re.search(r"forking: +[\d.]+ s.*\nreplaying: +[\d.]+ s", said) and "the same scores" in said
    assert len(client.tree()) == before
