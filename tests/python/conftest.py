"""Fixtures for the Python package and the web page. `tests/common/python.rs` runs these tests."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

assert "FORKLING_URL" not in os.environ, "these tests must not reach another daemon"
SCREENSHOTS = Path(__file__).parents[2] / "target/screenshots"
# The browser then looks up no name but these, and so reaches nothing beyond loopback.
BROWSER_FLAGS = ["--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def wait_for(condition):
    while not (result := condition()):
        time.sleep(0.02)
    return result


@pytest.fixture
def eventually():
    return wait_for


@pytest.fixture
def sized():
    return lambda long, short: long if os.environ.get("FORKLING_TEST_SIZE") == "long" else short


@pytest.fixture
def cli():
    def cli(*arguments):
        return subprocess.check_output([os.environ["FORKLING_PROGRAM"], *arguments], text=True).strip()

    return cli


@pytest.fixture
def kill_daemon(cli):
    return lambda: os.kill(json.loads(cli("status", "--json"))["pid"], signal.SIGKILL)


@pytest.fixture
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "the page's tests need Chromium"
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture
def open_page(browser, cli):
    """Opens a link, by default that of `forkling ui`. No page may throw an error or break its own policy."""
    faults = []

    def open_page(link=None, **options):
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 800}, **options})
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.goto(link or cli("ui", "--print"))
        return page

    yield open_page
    assert not faults


@pytest.fixture
def look():
    """Saves a screenshot, and checks that nothing is wider than the window."""

    def look(page, name):
        page.screenshot(path=SCREENSHOTS / f"{name}.png")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name

    return look
