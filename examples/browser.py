"""Logs Chromium in to a site, forks the desktop, and takes another path in each fork, with screenshots.

E2B's desktop SDK makes the sandbox, and Playwright drives its browser from here:

    pip install e2b-desktop playwright
    eval "$(forkling env)"
    python examples/browser.py [--restart]
"""

import argparse
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2b_desktop import Sandbox  # type: ignore[import-untyped]
from playwright.sync_api import Page, sync_playwright

# Its sessions are only in its memory, and their cookies only in the browser's.
SITE = """
import http.server, secrets
sessions = {}
class Shop(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        sessions[cookie := "session=" + secrets.token_hex()] = []
        self.answer(303, "", {"Location": "/", "Set-Cookie": cookie})
    def do_GET(self):
        cart = sessions.get(self.headers["Cookie"])
        if cart is None:
            return self.answer(200, "<form method=post><input name=name><button>Log in</button></form>")
        if self.path in ("/tea", "/coffee"):
            cart.append(self.path[1:])
        self.answer(200, f"<h1>Cart: {cart}</h1><a href=tea>tea</a> <a href=coffee>coffee</a>")
    def answer(self, status, page, headers={}):
        self.send_response(status)
        for header in {"Content-Type": "text/html", **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(page.encode())
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Shop).serve_forever()
"""
# In seconds. On the emulated host, a browser takes minutes to start.
PATIENCE = 900
BROWSER = (
    "chromium --remote-debugging-port=9222 --user-data-dir=profile --start-maximized"
    f" --ipc-connection-timeout={PATIENCE} --disable-gpu-watchdog about:blank"
)


@contextmanager
def page_of(sandbox: Sandbox) -> Iterator[Page]:
    """The browser's first tab. The daemon routes by these headers."""
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "9222"}
    with sync_playwright() as playwright:
        address = os.environ["E2B_SANDBOX_URL"]
        browser = playwright.chromium.connect_over_cdp(address, headers=headers, timeout=PATIENCE * 1000)
        browser.contexts[0].set_default_timeout(PATIENCE * 1000)
        yield browser.contexts[0].pages[0]


def log_in(desktop: Sandbox) -> None:
    desktop.files.write("shop.py", SITE)
    for server in ("python shop.py", BROWSER):
        desktop.commands.run(f"{server} >/dev/null 2>&1", background=True, timeout=0).disconnect()
    ready = "curl -s localhost:8000 && curl -s localhost:9222/json | grep about:blank"
    desktop.commands.run(f"until {ready}; do sleep 2; done", timeout=PATIENCE)
    with page_of(desktop) as page:
        page.goto("http://localhost:8000")
        page.fill("input", "guest")
        page.click("button")
        print("logged in:", page.inner_text("h1"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--restart", action="store_true", help="restart the daemon before the forks")
    options = parser.parse_args()

    with Sandbox.create(timeout=4 * PATIENCE, request_timeout=PATIENCE) as desktop:
        log_in(desktop)
        desktop.pause()
        if options.restart:
            subprocess.run("forkling stop && forkling env >/dev/null", shell=True, check=True)
        for choice in ("tea", "coffee"):
            (fork,) = desktop.fork(timeout=PATIENCE)
            with fork, page_of(fork) as page:
                page.click(f"text={choice}")
                page.wait_for_url(f"**/{choice}")
                Path(f"{choice}.png").write_bytes(fork.screenshot())
                print(f"{choice}.png:", page.inner_text("h1"), flush=True)
        with page_of(desktop.connect(timeout=PATIENCE)) as page:
            page.reload()
            print("parent:", page.inner_text("h1"))


if __name__ == "__main__":
    main()
