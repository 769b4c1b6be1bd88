"""A program whose daemon is behind a proxy."""

import contextlib
import json
import socket
import threading

import pytest

import forkling


class Proxy:
    """Relays TCP on loopback, and counts the requests for leases."""

    def __init__(self, port):
        self.listener, self.sockets, self.leases = socket.create_server(("127.0.0.1", 0)), [], 0
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                pair = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.leases += b"/lease" in data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def restart(self):
        cut, self.sockets = self.sockets, []
        for each in cut:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(cli):
    proxy = Proxy(int(cli("start").rsplit(":", 1)[1]))
    yield proxy
    with proxy.listener:
        proxy.listener.shutdown(socket.SHUT_RDWR)
    proxy.restart()


def test_a_fork_outlives_a_restart_of_the_proxy_and_is_leased_again(sandbox, proxy, cli, eventually):
    client = forkling.Client(proxy.url, json.loads(cli("start", "--json"))["key"])

    def work(fork, _):
        for restarts in (1, 2):
            proxy.restart()
            eventually(lambda count=restarts: proxy.leases > count)
        return fork.info()["state"]

    assert client.sandbox(sandbox.id).map(work, [1])[0].result() == "running"
    assert len(client.tree()) == 1
    eventually(lambda: "forkling lease" not in [thread.name for thread in threading.enumerate()])
