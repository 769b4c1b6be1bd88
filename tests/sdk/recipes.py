"""Cells in the templates that `examples/templates` gives. `recipes.rs` builds those, and then runs these."""

import pytest
from e2b_code_interpreter import Sandbox


@pytest.mark.parametrize(
    ("language", "first", "second", "text", "failure", "cause"),
    [
        ("r", 'x <- 41; cat("ü\\n")', "x + 1", "[1] 42", 'stop("no")', "no"),
        ("java", 'int x = 41; System.out.print("ü\\n");', "x + 1", "42", "1 / 0", "/ by zero"),
    ],
    ids=["with_r", "with_java"],
)
def test_a_context_lasts_through_an_error_and_a_fork(language, first, second, text, failure, cause):
    with Sandbox.create(f"with-{language}", timeout=900) as sandbox:
        assert "".join(sandbox.run_code(first, language=language).logs.stdout) == "ü\n"
        assert cause in sandbox.run_code(failure, language=language).error.value
        (fork,) = sandbox.fork()
        with fork:
            assert fork.run_code(second, language=language).text.strip() == text
