"""Requests to a sandbox's own ports, and who may make them."""

import os
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import SandboxState
from websockets.sync.client import connect

URL, KEY = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]

# Answers with the request's head and body, or echoes one short WebSocket message after another.
SERVER = r"""
import base64, hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        body = f"{self.path}\n{self.headers}".encode() + self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    def do_GET(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept)
        while head := self.rfile.read(6):
            data = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)
            if head[0] & 15 == 8:
                self.close_connection = True
                return
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def post(sandbox, content=b"", port=8000, **headers):
    headers = {"Host": sandbox.get_host(port), **headers}
    return httpx.post(f"{URL}/a?b=c", content=content, headers=headers, timeout=120)


@pytest.fixture
def serving(create, eventually):
    def serving(**options):
        sandbox = create(**options)
        sandbox.files.write("server.py", SERVER)
        sandbox.commands.run("python3 server.py", background=True, timeout=0)
        token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
        eventually(lambda: post(sandbox, **token).status_code == 200)
        return sandbox

    return serving


@pytest.mark.slow
def test_http_and_websockets_reach_a_port_and_traffic_wakes_the_sandbox(serving):
    sandbox = serving(lifecycle={"on_timeout": "pause", "auto_resume": True})
    body = os.urandom(1 << 20)
    answer = post(sandbox, body).content
    assert answer.startswith(b"/a?b=c\n") and answer.endswith(body)
    by_header = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    assert httpx.post(URL, content=b"by header", headers=by_header).content.endswith(b"by header")
    closed = post(sandbox, port=8001)
    assert closed.status_code == 502 and "port is not open" in closed.json()["message"]

    daemon = socket.create_connection(("127.0.0.1", urlsplit(URL).port))
    with connect(f"ws://{sandbox.get_host(8000)}/", sock=daemon) as websocket:
        (child,) = sandbox.fork()
        websocket.send("through a fork")
        assert websocket.recv() == "through a fork"
    assert post(child, b"child").content.endswith(b"child")
    child.kill()

    sandbox.pause()
    assert post(sandbox, b"awake").content.endswith(b"awake")
    assert sandbox.get_info().state == SandboxState.RUNNING


@pytest.mark.slow
def test_a_private_port_needs_its_token_and_the_guest_never_sees_a_secret(serving):
    sandbox = serving(network={"allow_public_traffic": False, "mask_request_host": "inside:${PORT}"})
    assert post(sandbox).status_code == 403
    secrets = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token, "X-API-KEY": KEY}
    seen = post(sandbox, **secrets, Authorization="Basic own").text
    assert "Host: inside:8000" in seen and "Basic own" in seen
    assert not any(secret in seen for secret in secrets.values())
    sandbox.pause()
    assert post(sandbox, **secrets).status_code == 502


def test_https_previews_have_an_authority_that_vouches_for_nothing_else(serving, forkling, tmp_path):
    sandbox, authority = serving(), forkling("ca")
    curl = ["curl", "-sS", "--noproxy", "*", "--data", "over tls", f"https://{sandbox.get_host(8000)}/"]
    assert subprocess.check_output([*curl, "--cacert", authority]).endswith(b"over tls")
    assert b"certificate" in subprocess.run(curl, capture_output=True).stderr

    trusting = ssl.create_default_context(cafile=authority)
    with socket.create_connection(("127.0.0.1", urlsplit(URL).port)) as daemon, pytest.raises(ssl.SSLError):
        trusting.wrap_socket(daemon, server_hostname="example.test")

    # Not even whoever has its key can make it vouch for another name.
    def verdict(name):
        make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", "-keyout", "key"]
        make += ["-CA", authority, "-CAkey", f"{os.environ['FORKLING_HOME']}/ca-key.pem"]
        leaf = subprocess.check_output([*make, "-addext", f"subjectAltName={name}"], cwd=tmp_path)
        verify = subprocess.run(["openssl", "verify", "-CAfile", authority], input=leaf, capture_output=True)
        return (verify.stdout + verify.stderr).decode()

    assert "OK" in verdict("DNS:a.localhost")
    assert "subtree violation" in verdict("DNS:example.test")
    assert "subtree violation" in verdict("IP:192.0.2.1")


def test_a_token_opens_its_own_sandbox_and_no_other(sandbox):
    (child,) = sandbox.fork()

    def status(target, port, path, **headers):
        address = {"E2b-Sandbox-Id": target.sandbox_id, "E2b-Sandbox-Port": str(port)}
        return httpx.get(URL + path, headers={**address, **headers}).status_code

    own = {"X-Access-Token": sandbox._envd_access_token}
    for port, path in ((49983, "/files?path=/etc/hostname"), (49999, "/contexts")):
        assert [status(sandbox, port, path, **own), status(child, port, path, **own)] == [200, 401]
        assert status(sandbox, port, path) == 401

    url = child.download_url("/etc/hostname")
    assert httpx.get(url).text == f"{child.sandbox_id}\n"
    assert httpx.get(url.replace("hostname", "shadow")).status_code == 401
    assert httpx.get(child.download_url("/etc/hostname", use_signature_expiration=-5)).status_code == 401
    assert httpx.get(f"{URL}/v2/sandboxes", headers=own).status_code == 401
    child.kill()


def test_a_signature_that_cannot_be_valid_is_refused_without_a_search() -> None:
    def refusal(**query: str) -> str:
        answer = httpx.get(f"{URL}/files", params={"path": "a", **query})
        assert answer.status_code == 401
        return str(answer.json()["message"])

    nobodys = "v1_" + "A" * 43
    assert "SHA-256" in refusal(signature="x")
    assert refusal(signature=nobodys, signature_expiration="1") == "signature is already expired"
    assert refusal(signature=nobodys) == "invalid signature"


@pytest.mark.slow
def test_a_rollback_keeps_the_token_and_ports_and_any_request_wakes_an_idle_sandbox(
    sandbox, forkling, eventually
):
    sandbox.files.write("page", "before")
    server = sandbox.commands.run("python3 -um http.server 8123", background=True, timeout=0)
    next(out for out, _, _ in server if out and "Serving" in out)
    server.disconnect()
    checkpoint = forkling("checkpoint", sandbox.sandbox_id)
    sandbox.files.write("page", "after")
    forkling("rollback", sandbox.sandbox_id, checkpoint)
    forkling("rm", checkpoint)
    forkling("set", sandbox.sandbox_id, "--idle", "1s")
    end = sandbox.get_info().end_at

    def page():
        headers = {"host": sandbox.get_host(8123)}
        return httpx.get(f"{os.environ['E2B_SANDBOX_URL']}/page", headers=headers, timeout=120).text

    for read in (page, lambda: sandbox.files.read("page")):
        eventually(lambda: sandbox.get_info().state == "paused")
        assert read() == "before"
    assert sandbox.get_info().end_at == end
