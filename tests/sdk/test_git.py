"""The SDK's git helpers, which run git in the sandbox."""

import e2b
import pytest


@pytest.mark.slow
def test_a_commit_is_pushed_and_cloned(sandbox):
    git = sandbox.git
    git.configure_user("Ann", "ann@example.com")
    git.init("/tmp/origin.git", bare=True, initial_branch="main")
    git.init("work", initial_branch="main")
    sandbox.files.write("work/note", "text")
    git.add("work")
    git.commit("work", "Add a note")
    git.remote_add("work", "origin", "/tmp/origin.git")
    git.push("work", "origin", "main")
    git.clone("/tmp/origin.git", "copy")
    assert sandbox.files.read("copy/note") == "text"


@pytest.mark.slow
async def test_status_names_the_branch_and_what_is_new(sandbox):
    sandbox = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    await sandbox.git.init("work", initial_branch="trunk")
    await sandbox.files.write("work/note", "text")
    await sandbox.git.commit("work", "Begin", "Ann", "ann@example.com", allow_empty=True)
    status = await sandbox.git.status("work")
    assert (status.current_branch, [file.name for file in status.file_status]) == ("trunk", ["note"])
