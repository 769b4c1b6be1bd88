import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "check_imports.py"
LAYOUT = "//! # Layout\n//! | `b` |\n//! | `a` |\n"


@pytest.mark.parametrize(
    ("overview", "b", "complaint"),
    [
        ("", "// use crate::a::A;\n#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}\n", ""),
        ("", "use crate::{a::A};", "a circle"),
        ("", "use crate::A;", "a circle"),
        ("", "fn f() { super::a::g() }", "a circle"),
        (LAYOUT, "", "against the layout: a uses crate::b::B"),
    ],
)
def test_a_second_module_may_not_use_the_one_that_uses_it(tmp_path, overview, b, complaint):
    (tmp_path / "lib.rs").write_text(f"{overview}mod a;\nmod b;\npub use a::A;\n")
    (tmp_path / "a.rs").write_text("use crate::b::B;\npub struct A;\n")
    (tmp_path / "b.rs").write_text(b)
    outcome = subprocess.run(
        [sys.executable, SCRIPT, tmp_path / "lib.rs"], capture_output=True, text=True, check=False
    )
    assert (outcome.returncode, outcome.stderr) == (bool(complaint), "")
    assert complaint in outcome.stdout
