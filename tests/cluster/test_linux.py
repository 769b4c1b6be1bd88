"""Users' programs on Linux guests, through the one address."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from tools import LOGS, REPOSITORY, run

PROGRAMS = Path(__file__).parent / "programs"


class Program:
    """One of `programs/`, which prints the number of each round that it finishes."""

    def __init__(self, fleet, name):
        self.log = LOGS / f"{name}.log"
        with self.log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, PROGRAMS / f"{name}.py"],
                env=fleet.client_variables(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def wait_for_a_round(self):
        assert self.process.stdout.readline(), self.log.read_text()

    def finish(self):
        """Has it run one more whole round, and gives the number of rounds."""
        rounds, _ = self.process.communicate()
        assert self.process.returncode == 0, self.log.read_text()
        return int(rounds.split()[-1])

    def close(self):
        self.process.kill()
        self.process.wait()


def test_an_e2b_program_and_a_search_run_on_through_a_rolling_upgrade(linux_fleet):
    with linux_fleet.failing_no_request(), contextlib.ExitStack() as stack:
        names = ("e2b_program", "search_program")
        programs = [stack.enter_context(contextlib.closing(Program(linux_fleet, name))) for name in names]
        for program in programs:
            program.wait_for_a_round()
        exit_codes = linux_fleet.upgrade()
        rounds = [program.finish() for program in programs]

    print(f"rounds of {names}: {rounds}")
    # One before the upgrade, one after it, and some during it.
    assert min(rounds) > 2
    assert exit_codes == [0] * linux_fleet.replicas


def test_the_example_search_finds_its_patches(linux_fleet):
    printed = run(sys.executable, REPOSITORY / "examples/search.py", env=linux_fleet.client_variables())
    assert "+    ordered = sorted(values)" in printed
    assert "+    return (ordered[middle - 1] + ordered[middle]) / 2" in printed


def test_every_daemon_has_a_volumes_files(linux_fleet, tmp_path):
    (tmp_path / "note").write_text("shared")
    volume = linux_fleet.api.call("POST", "/volumes", {"name": "notes"})
    linux_fleet.forkling("volume", "cp", tmp_path / "note", "notes:/note")
    assert (
        linux_fleet.forkling("run", "-t", "base", "--mount", "notes:/notes", "--", "cat", "/notes/note")
        == "shared"
    )
    for api in linux_fleet.daemons().values():
        assert api.text(f"/volumecontent/{volume['id']}/file?path=/note") == "shared"


def test_a_template_is_built_from_an_uploaded_image(linux_fleet, tmp_path):
    programs = tmp_path / "root/bin"
    programs.mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), programs)
    for name in ("sh", "echo"):
        (programs / name).symlink_to("busybox")
    run("tar", "--create", "--file", tmp_path / "root.tar", "--directory", tmp_path / "root", ".")
    linux_fleet.forkling("template", "build", "tiny", "--image", tmp_path / "root.tar")
    # The ingress takes the daemons in turn.
    for _ in range(linux_fleet.replicas):
        assert linux_fleet.forkling("run", "-t", "tiny", "--", "echo", "hello") == "hello"
