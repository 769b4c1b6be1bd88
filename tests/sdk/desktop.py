"""E2B's desktop SDK on the template `desktop`. `work.rs` runs these, since they take minutes."""

import os

import e2b_desktop
import httpx
import pytest
from websockets.sync.client import connect

PATIENCE = 900
pytestmark = pytest.mark.timeout(2 * PATIENCE)


def viewed(sandbox):
    """The size of the display that noVNC's page would show."""
    address = os.environ["E2B_SANDBOX_URL"]
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "6080"}
    assert "noVNC" in httpx.get(f"{address}/vnc.html", headers=headers, timeout=PATIENCE).text
    address = address.replace("http", "ws") + "/websockify"
    with connect(address, additional_headers=headers, open_timeout=PATIENCE, ping_interval=None) as socket:
        incoming = (byte for message in socket for byte in message)

        def read(count):
            return bytes(next(incoming) for _ in range(count))

        # RFC 6143: the version, no authentication, a shared display.
        socket.send(read(12))
        assert 1 in read(read(1)[0])
        socket.send(b"\1")
        assert read(4) == bytes(4)
        socket.send(b"\1")
        return int.from_bytes(read(2)), int.from_bytes(read(2))


def test_the_mouse_the_keyboard_and_the_live_view_work(eventually):
    options = {"resolution": (800, 600), "timeout": 2 * PATIENCE, "request_timeout": PATIENCE}
    with e2b_desktop.Sandbox.create(**options) as desktop:
        assert desktop.get_screen_size() == (800, 600)
        desktop.launch("xfce4-terminal")
        shown = "until xdotool search --onlyvisible --name ^Terminal; do sleep 1; done"
        desktop.commands.run(shown, timeout=PATIENCE)
        desktop.left_click(300, 200)
        assert desktop.get_cursor_position() == (300, 200)
        desktop.write("echo $((6*7)) >a; mv a typed")
        desktop.press("enter")
        eventually(lambda: desktop.files.exists("typed"))
        assert desktop.files.read("typed") == "42\n"
        assert desktop.screenshot()[16:24] == (800).to_bytes(4) + (600).to_bytes(4)

        desktop.stream.start()
        assert viewed(desktop) == (800, 600)


def test_the_command_line_starts_a_desktop_too(create, forkling):
    sandbox = create("desktop")
    forkling("exec", "-d", "-u", "user", sandbox.sandbox_id, "--", "start-desktop", "640x480")
    ready = "until netstat -tln | grep :6080 && pgrep xfwm4; do sleep 2; done"
    sandbox.commands.run(ready, timeout=PATIENCE)
    assert viewed(sandbox) == (640, 480)
