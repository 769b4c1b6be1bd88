"""The code interpreter, through E2B's own SDK."""

import asyncio
import base64
import os
import time

import e2b
import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

PNG = b"\x89PNG"


def run(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution


def printed(sandbox, code, **options):
    return "".join(run(sandbox, code, **options).logs.stdout)


@pytest.mark.slow
def test_cells_share_a_warm_interpreter_in_the_users_home(interpreter):
    first = run(interpreter, "import os, sys; x = 20; 'pandas' in sys.modules, os.getcwd()")
    assert (first.text, first.execution_count) == ("(True, '/home/user')", 1)
    second = run(interpreter, "import asyncio\nawait asyncio.sleep(0)\nx + 1")
    assert (second.text, second.execution_count) == ("21", 2)
    assert printed(interpreter, "%matplotlib inline\n!echo {x}") == "20\n"

    failed = interpreter.run_code("def f():\n    raise KeyError('k')\nprint('a', file=sys.stderr); f()")
    assert (failed.error.name, failed.error.value, failed.logs.stderr) == ("KeyError", "'k'", ["a\n"])
    assert "line 2, in f" in failed.error.traceback
    assert "forkling" not in failed.error.traceback


def test_cells_run_as_root_and_commands_as_the_user(interpreter: e2b.Sandbox) -> None:
    run(interpreter, "import pathlib; pathlib.Path('made').write_text('cell ')")
    with pytest.raises(e2b.CommandExitException, match="Permission denied"):
        interpreter.commands.run("echo user >> made")
    interpreter.commands.run("echo root >> /home/user/made", user="root")
    assert interpreter.commands.run("cat made").stdout == "cell root\n"


def test_output_survives_being_cut_inside_a_character(interpreter):
    text = "é€😀\u2028\x85\n"
    raw = text.encode() + b"\xff"
    code = f"import os, time\nfor byte in {raw!r}: os.write(1, bytes([byte])); time.sleep(0.02)"
    assert printed(interpreter, code) == text + "\ufffd"


def test_values_come_in_their_rich_formats(interpreter):
    code = """
    import numpy, pandas, PIL.Image
    class Formula:
        def _repr_latex_(self): return '$x$'
    display(Formula(), {'n': numpy.int64(1), 'gap': float('nan')}, PIL.Image.new('RGB', (2, 2)))
    display({'application/x-own': [1]}, raw=True)
    pandas.DataFrame({'a': [1, 2], 'when': pandas.to_datetime(['2024-05-06', None])})
    """
    formula, mapping, image, own, table = run(interpreter, code).results
    assert (formula.latex, formula.is_main_result) == ("$x$", False)
    assert mapping.json == {"n": 1, "gap": None}
    assert base64.b64decode(image.png).startswith(PNG)
    assert own.extra == {"application/x-own": [1]}
    assert table.is_main_result and "<table" in table.html
    assert table.data == {"a": [1, 2], "when": ["2024-05-06T00:00:00", None]}


@pytest.mark.slow
def test_a_structured_result_is_absent_rather_than_incomplete(interpreter: Sandbox) -> None:
    code = """
    import pandas, matplotlib.pyplot as plt
    display(pandas.DataFrame([[1, 2]], columns=['a', 'a']), pandas.DataFrame([[1, 2]], columns=[1, '1']))
    display([{1: 'number', '1': 'text'}])
    plt.scatter([1, 2], [3, 5]); plt.plot([1, 2], [3, 4]); plt.show()
    """
    execution = run(interpreter, code)
    same, same_as_text, mapping, mixed = execution.results
    assert (same.data, same_as_text.data, mapping.json) == (None, None, None)
    assert "<table" in same.html and "number" in mapping.text
    assert "columns have one name" in "".join(execution.logs.stderr)
    assert mixed.png and (mixed.chart.type, mixed.chart.elements) == ("unknown", [])


@pytest.mark.slow
def test_a_figure_is_shown_once_whether_or_not_it_is_asked_for(interpreter):
    code = """
    import matplotlib.pyplot as plt
    plt.bar(['a', 'b'], [3, 4]); plt.ylabel('Mass (kg)'); plt.show()
    plt.plot([5, 6], label='rise');
    """
    bars, line = run(interpreter, code).results
    assert all(base64.b64decode(figure.png).startswith(PNG) for figure in (bars, line))
    assert [(bar.label, bar.value) for bar in bars.chart.elements] == [("a", 3), ("b", 4)]
    assert bars.chart.y_unit == "kg"
    assert [(each.label, each.points) for each in line.chart.elements] == [("rise", [(0, 5), (1, 6)])]
    assert run(interpreter, "pass").results == []


def test_a_result_may_be_larger_than_a_frame(interpreter):
    (result,) = run(interpreter, "display({'text/html': 'abcde' * 2**20}, raw=True)").results
    assert result.html == "abcde" * 2**20


def test_a_malformed_result_ends_only_its_own_call(interpreter):
    code = "from _forkling.channel import channel; channel.send_result(b'{nonsense')"
    assert interpreter.run_code(code).error.name == "UnexpectedEndOfExecution"
    assert run(interpreter, "1 + 1").text == "2"


async def test_a_calls_variables_lie_over_the_sandboxs_for_that_call():
    async with await AsyncSandbox.create(envs={"A": "sandbox"}) as sandbox:
        for language, code in [
            ("python", "import os; print(os.environ['A'], os.getenv('B', 'unset'))"),
            ("bash", 'echo "$A" "${B-unset}"'),
        ]:
            during = await sandbox.run_code(code, language=language, envs={"A": "it's", "B": "$b"})
            after = await sandbox.run_code(code, language=language)
            assert (during.logs.stdout, after.logs.stdout) == (["it's $b\n"], ["sandbox unset\n"])
        with pytest.raises(SandboxException, match="cannot be an environment variable"):
            await sandbox.run_code("1", envs={"A=B": "c"})


async def test_output_streams_and_leaving_interrupts_or_withdraws_the_code(interpreter):
    sandbox = await AsyncSandbox.connect(interpreter.sandbox_id)
    for language, endless, queued, check in [
        ("python", "import time; x = 1; print('on'); time.sleep(600)", "x = 2", "print(x)"),
        ("bash", "x=1; f() { echo on; while :; do :; done; }; f; x=3", "x=2", "echo $x"),
    ]:
        heard = asyncio.Queue()
        call = asyncio.create_task(sandbox.run_code(endless, language=language, on_stdout=heard.put))
        output = await asyncio.wait_for(heard.get(), 60)
        assert output.line == "on\n"
        assert abs(output.timestamp / 1e9 - time.time()) < 60
        with pytest.raises(TimeoutException):
            await sandbox.run_code(queued, language=language, timeout=1)
        # Hanging up has no answer to wait for, but this request to the agent follows it.
        await sandbox.list_code_contexts()
        call.cancel()
        assert (await sandbox.run_code(check, language=language, timeout=60)).logs.stdout == ["1\n"]


def test_contexts_are_created_restarted_and_removed(interpreter):
    context = interpreter.create_code_context(language="bash", cwd="/tmp")
    assert interpreter.list_code_contexts()[-1] == context
    assert printed(interpreter, "declare x=1; pwd; cd /", context=context) == "/tmp\n"
    assert printed(interpreter, "echo $x $PWD", context=context) == "1 /\n"
    assert printed(interpreter, "echo ${x-unset} $PWD", language="bash") == "unset /home/user\n"
    error = interpreter.run_code("(exit 3)", context=context).error
    assert (error.name, error.value) == ("ExitStatus", "3")

    interpreter.restart_code_context(context)
    fresh = run(interpreter, "echo ${x-unset} $PWD", context=context)
    assert (fresh.logs.stdout, fresh.logs.stderr, fresh.execution_count) == (["unset /tmp\n"], [], 1)

    interpreter.remove_code_context(context)
    with pytest.raises(NotFoundException):
        interpreter.run_code("true", context=context)
    with pytest.raises(SandboxException, match="no such folder"):
        interpreter.create_code_context(cwd="/nowhere")
    with pytest.raises(SandboxException, match="cannot be removed"):
        interpreter.remove_code_context("default")
    languages = [each.language for each in interpreter.list_code_contexts()]
    assert languages == ["python", "javascript", "bash", "typescript"]


def test_a_dead_interpreter_is_reported_and_replaced(interpreter):
    error = interpreter.run_code("x=1; exit 7", language="bash").error
    assert (error.name, "exited with code 7" in error.value) == ("InterpreterDied", True)
    assert printed(interpreter, "echo ${x-unset}", language="bash") == "unset\n"


def test_bash_draws_other_numbers_in_each_fork_unless_it_was_seeded(interpreter):
    seeded = interpreter.create_code_context(language="bash")
    run(interpreter, "RANDOM=1", context=seeded)
    run(interpreter, "MY_RANDOM=$RANDOM", language="bash")
    (child,) = interpreter.fork()
    with child:
        draw = "echo $RANDOM $RANDOM $RANDOM"
        assert printed(child, draw, language="bash") != printed(interpreter, draw, language="bash")
        assert printed(child, draw, context=seeded) == printed(interpreter, draw, context=seeded)


def test_contexts_go_with_a_sandbox_through_pause_and_fork(interpreter):
    context = interpreter.create_code_context(language="bash")
    run(interpreter, "x=1", context=context)
    run(interpreter, "x = [1]")
    interpreter.pause()
    interpreter.connect()
    (child,) = interpreter.fork()
    with child:
        assert printed(child, "echo $((++x))", context=context) == "2\n"
        execution = run(child, "x.append(2); x")
        assert (execution.results[0].json, execution.execution_count) == ([1, 2], 2)
    assert printed(interpreter, "echo $x", context=context) == "1\n"
    assert run(interpreter, "x").text == "[1]"


@pytest.mark.slow
def test_javascript_and_typescript_last_through_a_fork(interpreter):
    run(interpreter, "let n = 1", language="js", timeout=300)
    run(interpreter, "enum Size { Small = 5 }; let n: number = Size.Small", language="ts", timeout=300)
    (child,) = interpreter.fork()
    with child:
        assert [run(child, "++n", language=language).text for language in ("js", "ts")] == ["2", "6"]
        assert child.run_code("let x: = 1", language="ts").error.name == "SyntaxError"


@pytest.mark.slow
def test_tables_go_through_parquet_and_excel(interpreter):
    code = """
    import pandas
    table = pandas.DataFrame({'a': [1, 2], 'b': ['x', 'é']})
    table.to_parquet('t.parquet'); table.to_excel('t.xlsx', index=False)
    pandas.read_parquet('t.parquet').equals(table), pandas.read_excel('t.xlsx').equals(table)
    """
    assert run(interpreter, code, timeout=300).text == "(True, True)"


def test_what_is_not_supported_is_refused_in_words(interpreter):
    with pytest.raises(SandboxException, match="does not support the language"):
        interpreter.run_code("1", language="cobol")
    with pytest.raises(SandboxException, match="needs `Rscript`"):
        interpreter.run_code("1", language="r")
    headers = {
        "E2b-Sandbox-Id": interpreter.sandbox_id,
        "E2b-Sandbox-Port": "49999",
        "X-Access-Token": interpreter._envd_access_token,
    }
    url = os.environ["E2B_SANDBOX_URL"] + "/execute"
    response = httpx.post(url, headers=headers, json={"code": "1", "user": "ann"}, trust_env=False)
    assert (response.status_code, "unknown field `user`" in response.text) == (400, True)
