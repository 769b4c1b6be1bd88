"""A plain program for E2B's SDK. It works in rounds until its standard input ends."""

import select
import sys
import urllib.request

from e2b import Sandbox

# Its count is only in its memory, so it shows whether the process was restarted or taken back in time.
COUNTER = """
import http.server, itertools
visits = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = str(next(visits)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
server = http.server.HTTPServer(("0.0.0.0", 8000), Handler)
open("/home/user/listening", "w").close()
server.serve_forever()
"""
# The emulated host is slow.
SECONDS = 600

sandbox = Sandbox.create("base", timeout=3600, request_timeout=SECONDS)
sandbox.files.write("counter.py", COUNTER)
counter = sandbox.commands.run("python3 counter.py 2>/dev/null", background=True, timeout=0)
counter.disconnect()
sandbox.commands.run("until [ -e listening ]; do sleep 0.2; done", timeout=SECONDS)

rounds = 0
is_last = False
while not is_last:
    is_last = bool(select.select([sys.stdin], [], [], 0)[0])
    rounds += 1
    lines = sandbox.commands.run(f"echo {rounds} >>rounds; cat rounds", timeout=SECONDS).stdout
    assert lines.split() == [str(number) for number in range(1, rounds + 1)], lines

    text = f"round {rounds}\n" * 10_000
    sandbox.files.write("notes.txt", text)
    if rounds % 3 == 1:
        sandbox.pause()
        sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=3600, request_timeout=SECONDS)
    assert sandbox.files.read("notes.txt") == text

    assert counter.pid in [process.pid for process in sandbox.commands.list()]
    with urllib.request.urlopen(f"https://{sandbox.get_host(8000)}", timeout=SECONDS) as answer:
        assert (visits := int(answer.read())) == rounds, f"visit {visits} in round {rounds}"
    print(rounds, flush=True)

assert sandbox.kill()
