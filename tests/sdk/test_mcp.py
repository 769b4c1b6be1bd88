"""`forkling mcp`, through the official Python client."""

import asyncio
import base64
import contextlib
import json
import os
import re

import pytest
from e2b import Template
from mcp import Client, StdioServerParameters


@contextlib.asynccontextmanager
async def connect(*flags):
    """Gives the client, and a function that calls a tool and returns the parts of its answer."""
    program = os.environ["FORKLING_PROGRAM"]
    server = StdioServerParameters(command=program, args=["mcp", *flags], env=dict(os.environ))
    async with Client(server) as client:

        async def call(tool, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            return [
                part.text if part.type == "text" else base64.b64decode(part.data) for part in result.content
            ]

        yield client, call


@pytest.mark.slow
async def test_a_model_can_run_plot_branch_compare_and_go_back():
    async with connect() as (client, call):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(tools) == 18 and all(tool.description for tool in tools.values())
        assert tools["run"].input_schema["required"] == ["sandbox", "command"]

        [sandbox] = await call("create", name="model")
        at = {"sandbox": "model"}
        await call("write_file", **at, path="/work/deep/a.txt", content="één\n")
        code = "x = 41; print('said'); import matplotlib.pyplot as p; p.plot([1]); p.savefig('/work/p.png')"
        said, plot = await call("evaluate", **at, code=code)
        assert said == "said\n" and plot.startswith(b"\x89PNG")
        assert (await call("read_file", **at, path="/work/p.png"))[0].startswith(b"\x89PNG")
        assert (await call("list_files", **at, path="/work/deep")) == ["a.txt (6 bytes)"]

        await call("checkpoint", **at, name="calm")
        [fork] = await call("fork", source="calm")
        ran = await call(
            "run",
            fails=True,
            sandbox=fork,
            command="echo two >> a.txt; echo no >&2; exit 3",
            workdir="/work/deep",
        )
        assert ran == ["[standard error]\nno\n", "[exit code 3]"]
        [diff] = await call("diff", **{"from": "calm"}, to=fork, paths=["/work"], patches=True)
        assert diff.startswith("M /work/deep/a.txt\n") and diff.endswith(" één\n+two")

        stuck = await call("evaluate", fails=True, **at, code="x = 0\nwhile True: pass", timeout_seconds=3)
        assert "KeyboardInterrupt" in stuck[-1]
        await call("rollback", **at, checkpoint="calm")
        assert await call("evaluate", **at, code="x + 1") == ["42"]
        assert await call("read_file", **at, path="/work/deep/a.txt") == ["één\n"]
        assert await call("run", fails=True, **at, command="sleep 99", timeout_seconds=1) == [
            "[killed after 1 s]"
        ]

        assert fork[:12] in (await call("tree"))[0]
        for target in (fork, "calm", sandbox):
            await call("remove", target=target)
        assert "there is no sandbox" in (await call("run", fails=True, **at, command="true"))[0]


@pytest.mark.slow
async def test_a_model_can_patch_search_work_in_the_background_and_read_long_output():
    async with connect("--scope", "searcher") as (client, call):
        [sandbox] = await call("create", template="base")
        at = {"sandbox": sandbox}
        await call(
            "run", **at, command="mkdir -p /r/src; cd /r; git init -q; seq 3 > src/n; chown -R user /r"
        )
        patch = "diff --git a/n b/n\n--- a/n\n+++ b/n\n@@ -1,9 +1,9 @@\n 1\n-2\n+two\n 3"
        await call("apply_patch", **at, folder="/r/src", patch=patch)
        assert (
            "does not apply" in (await call("apply_patch", fails=True, **at, folder="/r/src", patch=patch))[0]
        )
        assert (await call("run", **at, command="cat /r/src/n; stat -c %U /r/src/n"))[
            0
        ] == "1\ntwo\n3\nuser\n"

        await call("write_file", **at, path="/r/roots/a", content="a\n")
        patch = "--- a/roots/a\n+++ b/roots/a\n@@ -1 +1 @@\n-a\n+b\n"
        patch += "--- /dev/null\n+++ b/new/c\n@@ -0,0 +1 @@\n+c\n"
        await call("apply_patch", **at, folder="/r", patch=patch)
        owners = await call("run", **at, workdir="/r", command="cat roots/a; stat -c %U roots/a new new/c")
        assert owners[0].split() == ["b", "root", "user", "user"]

        commands = ["echo 5 > s", "echo 8 > s; echo said", "echo what > s"]
        [tried] = await call(
            "each", source=sandbox, commands=commands, workdir="/r", score="cat s", keep_best=True
        )
        [best] = re.findall(r"\b\w{20}$", tried, re.MULTILINE)
        assert "[command 2: output]\nsaid" in tried and 'ended with "what"' in tried
        [tried] = await call(
            "each", source=sandbox, commands=["true", "echo 1 > s"], score="cat s", keep_first=True
        )
        await call("remove", target=tried.splitlines()[2].split()[-1])
        await call("annotate", target=best, labels={"idea": "eight"})
        assert (await call("tree", best=1))[0].split()[-2:] == ["8", "idea=eight"]

        script = "echo one; until [ -e /go ]; do sleep 0.2; done; echo two; sleep 999"
        pid = int(re.search(r"\d+", (await call("run", **at, command=script, background=True))[0])[0])
        heard = ""
        for word, then in [("one", "touch /go"), ("two", "true")]:
            while word not in heard:
                *output, ending = await call("wait", **at, pid=pid, seconds=1)
                heard += "".join(output)
            await call("run", **at, command=then)
        assert (heard, ending) == ("one\ntwo\n", "[still running]")
        await call("kill", **at, pid=pid)
        assert await call("wait", fails=True, **at, pid=pid) == ["[exit code 137]"]

        reports = []

        async def note(progress, total, message):
            reports.append(message)
            if message == "30000":
                await call("run", **at, command="touch /heard")

        script = "seq 30000; until [ -e /heard ]; do sleep 0.2; done"
        result = await client.call_tool("run", {**at, "command": script}, progress_callback=note)
        rest, whole = result.content[0].text.partition("\n")[0], ""
        while more := re.search(r"read_more with id (\d+) and offset (\d+)", rest):
            [part] = await call("read_more", id=int(more[1]), offset=int(more[2]))
            text, _, rest = part.partition("\n[")
            whole += text
        assert "30000" in reports and whole.split() == [str(n) for n in range(1, 30001)]
        for target in (best, sandbox):
            await call("remove", target=target)


async def test_a_model_reaches_only_what_it_made_or_was_given(forkling):
    private = forkling("create", "-t", "base", "--name", "private")
    kept = forkling("checkpoint", private, "--name", "private-kept")
    async with connect("--scope", "first") as (_, call):
        [own] = await call("create", name="own", template="base")
        assert "taken" in (await call("create", fails=True, name="private", template="base"))[0]
        for tool, arguments in [
            ("run", {"sandbox": "private", "command": "true"}),
            ("evaluate", {"sandbox": private, "code": "1"}),
            ("read_file", {"sandbox": private[:12], "path": "/etc/passwd"}),
            ("write_file", {"sandbox": private, "path": "/tmp/a", "content": ""}),
            ("list_files", {"sandbox": private, "path": "/"}),
            ("checkpoint", {"sandbox": private}),
            ("fork", {"source": kept}),
            ("rollback", {"sandbox": own, "checkpoint": kept}),
            ("rollback", {"sandbox": private, "checkpoint": kept}),
            ("diff", {"from": own, "to": private}),
            ("diff", {"from": kept, "to": own}),
            ("remove", {"target": private}),
            ("wait", {"sandbox": private, "pid": 1}),
            ("kill", {"sandbox": private, "pid": 1}),
            ("apply_patch", {"sandbox": private, "folder": "/", "patch": ""}),
            ("each", {"source": kept, "commands": ["true"]}),
            ("annotate", {"target": kept, "score": 1}),
            ("tree", {"root": private}),
        ]:
            assert "among yours" in (await call(tool, fails=True, **arguments))[0], tool
        [tree] = await call("tree")
        assert own[:12] in tree and "private" not in tree

    async with connect("--scope", "second", "--grant", "private-kept") as (_, call):
        for target in (own, private):
            assert "among yours" in (await call("remove", fails=True, target=target))[0]
        await call("remove", target="private-kept")
    async with connect("--scope", "first") as (_, call):
        assert await call("create", name="own", template="base") == [own]
        await call("remove", target="own")
    async with connect("--all") as (_, call):
        await call("remove", target="private")


@pytest.mark.slow
async def test_relative_paths_start_where_commands_run():
    image, username, password = os.environ["TINY_IMAGE"].split()
    template = Template().from_image(image, username=username, password=password).set_workdir("/repo")
    Template.build(template, "repo", memory_mb=128)
    async with connect() as (_, call):
        [sandbox] = await call("create", template="repo")
        at = {"sandbox": sandbox}
        await call("write_file", **at, path="src/a.txt", content="one")
        assert await call("run", **at, command="pwd; cat src/a.txt") == ["/repo\none", "[exit code 0]"]
        assert await call("read_file", **at, path="src/a.txt") == ["one"]
        assert await call("list_files", **at, path="src") == ["a.txt (3 bytes)"]

        await call("run", **at, command="mkdir -p /root; rm -r /repo")
        await call("write_file", **at, path="b.txt", content="two")
        assert await call("run", **at, command="cat b.txt /root/b.txt") == ["twotwo", "[exit code 0]"]
        await call("remove", target=sandbox)
    assert Template.delete("repo")


@pytest.mark.slow
async def test_a_cancelled_call_stops(forkling):
    async with connect() as (client, call):
        [sandbox] = await call("create", template="base")
        at = {"sandbox": sandbox}

        async def wait_until(condition):
            await call("run", **at, command=f"until {condition}; do sleep 0.2; done")

        running = asyncio.create_task(
            client.call_tool("run", {**at, "command": "sleep 7001", "timeout_seconds": 9000})
        )
        await wait_until("pgrep -fx 'sleep 7001'")
        running.cancel()
        await wait_until("! pgrep -fx 'sleep 7001'")

        code = "import time\nopen('/tmp/begun', 'w').close()\nwhile True: time.sleep(0.1)"
        evaluating = asyncio.create_task(
            client.call_tool("evaluate", {**at, "code": code, "timeout_seconds": 9000})
        )
        await wait_until("test -e /tmp/begun")
        evaluating.cancel()
        # Cells run in turn, so this one needs the other to have ended.
        assert await call("evaluate", **at, code="6 * 7") == ["42"]

        async def wait_for_nodes(count):
            while len(json.loads(forkling("tree", sandbox, "--json"))) != count:
                await asyncio.sleep(0.2)

        trying = asyncio.create_task(
            client.call_tool("each", {"source": sandbox, "commands": ["sleep 7003"]})
        )
        await wait_for_nodes(3)
        trying.cancel()
        await wait_for_nodes(1)
        await call("remove", target=sandbox)
