"""`Template.build`, from a tiny image in a registry that `main.rs` runs on loopback."""

import os
from collections.abc import Callable
from pathlib import Path

import httpx
import pytest
from e2b import AsyncTemplate, BuildException, FileType, Sandbox, Template, wait_for_port

IMAGE, USERNAME, PASSWORD = os.environ["TINY_IMAGE"].split()
assert IMAGE.startswith("127.0.0.1:")


def tiny(context=None, password=PASSWORD):
    return Template(file_context_path=context).from_image(IMAGE, username=USERNAME, password=password)


@pytest.mark.slow
async def test_a_template_is_built_cached_tagged_and_deleted(tmp_path, create):
    (tmp_path / "www").mkdir()
    (tmp_path / "www/index.html").write_text("served")
    template = (
        tiny(tmp_path)
        .set_envs({"PATH": "/opt/bin:$PATH", "QUOTED": "a \"b\" 'c'"})
        .set_workdir("app")
        .copy("www", "www")
        .run_cmd('echo built by $(whoami) in $PWD | tee note; echo "$QUOTED" > in-step')
        .set_start_cmd('echo "$QUOTED $PATH" > at-start; httpd -f -p 8000 -h www', wait_for_port(8000))
    )
    log = []
    first = Template.build(
        template, "site", memory_mb=128, on_build_logs=lambda entry: log.append(entry.message)
    )
    assert "built by user in /home/user/app" in log
    assert Template.exists("site") and not Template.exists("sight")

    sandbox = create("site")
    assert sandbox.get_info().memory_mb == 128
    said = sandbox.commands.run(
        "wget -qO- localhost:8000; echo; stat -c %U www/index.html; echo $FROM_IMAGE ${QUOTED-unset}"
    )
    assert said.stdout == "served\nuser\nyes unset\n"
    assert sandbox.files.read("/home/user/app/in-step") == "a \"b\" 'c'\n"
    at_start = sandbox.files.read("/home/user/app/at-start")
    assert at_start.startswith("a \"b\" 'c' /opt/bin:/usr/local/sbin:")
    assert "QUOTED" not in sandbox.files.read("/etc/forkling/defaults.json")

    log.clear()
    second = await AsyncTemplate.build(
        template, "site:v2", memory_mb=128, on_build_logs=lambda entry: log.append(entry.message)
    )
    assert log.count("  CACHED") == 5 and "built by user in /home/user/app" not in log
    assert Template.assign_tags("site:v2", ["stable", "old"]).build_id == second.build_id
    Template.remove_tags("site", ["old", "v2"])
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("site")}
    assert tags == {"default": first.build_id, "stable": second.build_id}
    assert [info.build_count for info in Template.list().next_items() if info.template_id == "site"] == [2]
    assert Template.get_info("site").default_build.build_id == first.build_id
    assert [build.build_id for build in Template.list_builds("site", tags=["stable"]).next_items()] == [
        second.build_id
    ]

    failing = Template().from_template("site:stable").run_cmd("cat note; exit 7")
    with pytest.raises(BuildException, match=r"(?s)RUN cat note.*code 7.*built by user"):
        Template.build(failing, "site", memory_mb=128)
    assert Template.get_info("site").default_build.build_id == first.build_id

    assert Template.delete("site") and not Template.delete("site")
    assert sandbox.files.read("/home/user/app/note").startswith("built by")


@pytest.mark.slow
def test_a_pattern_copies_all_its_matches_in_their_folders(
    tmp_path: Path, create: Callable[..., Sandbox]
) -> None:
    matches = {"top.py", "a/x.py", "b/x.py", "a/deep/y.py"}
    for name in [*(f"src/{match}" for match in matches), "src/a/other.txt", "notes.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    template = tiny(tmp_path).copy("src/**/*.py", "/app").copy("*.md", "/app/docs")
    Template.build(template, "patterns", memory_mb=128)
    files = create("patterns").files
    found = {entry.path for entry in files.list("/app", depth=3) if entry.type == FileType.FILE}
    assert found == {f"/app/{name}" for name in [*matches, "docs/notes.md"]}
    assert files.read("/app/b/x.py") == "src/b/x.py"
    assert Template.delete("patterns")


def test_what_cannot_be_built_is_refused():
    with pytest.raises(BuildException, match=r"127\.0\.0\.1") as refusal:
        Template.build(tiny(password="not-the-password"), "locked")
    assert "not-the-password" not in str(refusal.value)
    with pytest.raises(BuildException, match='does not support "aws" credentials'):
        Template.build(Template().from_aws_registry(IMAGE, "id", "secret", "nowhere"), "cloud")
    with pytest.raises(BuildException, match="Forkling's own"):
        Template.build(tiny(), "base")
    assert not Template.exists("locked")
    unsigned = httpx.put(
        f"{os.environ['E2B_API_URL']}/template-files/abc?expires=99999999999&token=x", content=b"x"
    )
    assert unsigned.status_code == 401
