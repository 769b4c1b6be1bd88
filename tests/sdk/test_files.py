"""Files, folders and watchers through the SDK."""

import asyncio
import gzip
import hashlib
import io
import os

import e2b
import httpx
import pytest
from e2b import FilesystemEventType as Event


def changes(watcher):
    return [(event.type, event.name) for event in watcher.get_new_events()]


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_a_file_comes_back_as_it_was_written(sandbox, options):
    data = os.urandom(200_000)
    written = sandbox.files.write("new/földer/a b.bin", data, metadata={"Kind": "noise"}, **options)
    assert (written.path, written.metadata) == ("/home/user/new/földer/a b.bin", {"kind": "noise"})
    assert sandbox.files.read(written.path, format="bytes", gzip="gzip" in options) == data
    assert sandbox.files.write(written.path, "", **options).metadata is None
    assert sandbox.files.read(written.path) == ""


def test_a_large_file_streams_both_ways(sandbox, sized):
    block, count = os.urandom(1 << 20), sized(64, 8)
    sandbox.files.write("large", (bytes([number]) + block for number in range(count)))
    expected, received = hashlib.md5(), hashlib.md5()
    for number in range(count):
        expected.update(bytes([number]) + block)
    for piece in sandbox.files.read("large", format="stream"):
        received.update(piece)
    assert received.digest() == expected.digest()


def test_a_failed_upload_leaves_the_old_file_whole(sandbox: e2b.Sandbox) -> None:
    # On a file system of 5 MiB.
    path = "/run/lock/kept"
    sandbox.files.write(path, "the old text")
    cut_off = gzip.compress(os.urandom(200_000))[:100_000]
    headers = {"content-type": "application/octet-stream", "content-encoding": "gzip"}
    answer = httpx.post(sandbox.upload_url(path), content=cut_off, headers=headers, timeout=60)
    assert answer.status_code == 400
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write(path, bytes(6 << 20), gzip=True)
    assert sandbox.files.read(path) == "the old text"

    watcher = sandbox.files.watch_dir("/run/lock")
    sandbox.files.write(path, "new")
    assert sandbox.files.read(path) == "new"
    assert (Event.WRITE, "kept") in changes(watcher)


def test_many_files_go_in_one_form(sandbox):
    files = [{"path": f"many/{number}", "data": os.urandom(50_000)} for number in range(40)]
    assert [written.name for written in sandbox.files.write_files(files)] == [str(n) for n in range(40)]
    assert sandbox.files.read("many/39", format="bytes") == files[39]["data"]


def test_odd_names_are_written_listed_and_read_back(sandbox: e2b.Sandbox) -> None:
    in_a_form = ['say "hi".txt', "ends\\", "a\\\\b", "two\nlines\t", " a; name=b ", "a%20b+ü"]
    sandbox.files.write_files([{"path": f"odd/{name}", "data": name} for name in in_a_form])
    in_a_query = "100%22\x1b\x7f"
    sandbox.files.write(f"odd/{in_a_query}", in_a_query, use_octet_stream=True)
    found = {entry.name: sandbox.files.read(entry.path) for entry in sandbox.files.list("odd")}
    assert found == {name: name for name in [*in_a_form, in_a_query]}


def test_what_is_made_belongs_to_the_user(sandbox):
    sandbox.files.write("/srv/app/main.py", "")
    sandbox.files.write("~/own", "", user="root")
    owners = [
        sandbox.files.get_info(path).owner for path in ("/srv", "/srv/app", "/srv/app/main.py", "/root/own")
    ]
    assert owners == ["root", "user", "user", "root"]
    with pytest.raises(e2b.AuthenticationException):
        sandbox.files.write("file", "", user="nobody-here")


def test_folders_are_made_listed_moved_and_removed(sandbox):
    assert sandbox.files.make_dir("top/b/deep")
    assert not sandbox.files.make_dir("top/b")
    sandbox.files.write("a", "four")
    moved = sandbox.files.rename("a", "top/a/file")
    assert (moved.size, moved.permissions, moved.type) == (4, "-rw-r--r--", e2b.FileType.FILE)
    sandbox.commands.run("ln -s b top/link; ln -s nowhere top/loose")
    listed = {
        entry.path.removeprefix("/home/user/top/"): entry for entry in sandbox.files.list("top", depth=2)
    }
    assert list(listed) == ["a", "a/file", "b", "b/deep", "link", "loose"]
    assert (listed["link"].type, listed["link"].symlink_target) == (e2b.FileType.SYMLINK, "/home/user/top/b")
    sandbox.files.remove("top")
    assert not sandbox.files.exists("top")


def test_special_files_and_errors(sandbox):
    assert "MemTotal" in sandbox.files.read("/proc/meminfo")
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        sandbox.files.read("/etc")
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        sandbox.files.write("/etc", "")
    with pytest.raises(e2b.InvalidArgumentException, match="empty"):
        sandbox.files.remove("")
    # A file system of 5 MiB.
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write("/run/lock/large", io.BytesIO(bytes(6 << 20)))
    assert not sandbox.files.exists("/run/lock/large")


def test_signed_urls_and_bad_uploads(sandbox):
    with httpx.Client(trust_env=False, timeout=60) as client:
        url = sandbox.upload_url("signed")
        as_root = client.post(url, files={"file": b"text"}, auth=("root", ""))
        assert as_root.json() == [{"name": "signed", "type": "file", "path": "/home/user/signed"}]
        packed = client.get(sandbox.download_url("signed"), headers={"accept-encoding": "gzip"})
        assert (packed.headers["content-encoding"], packed.text) == ("gzip", "text")

        refusal = client.post(url, json={})
        assert (refusal.status_code, refusal.headers["connection"]) == (415, "close")
        octets = {"content-type": "application/octet-stream", "content-encoding": "gzip"}
        assert client.post(url, content=b"not gzip at all", headers=octets).status_code == 400
        form = {"content-type": "multipart/form-data; boundary=x", "content-encoding": "gzip"}
        endless = client.post(url, content=gzip.compress(b"--x\r\n" + b"h" * (8 << 20)), headers=form)
        assert "headers are too long" in endless.json()["message"]


def test_a_download_obeys_a_range(sandbox: e2b.Sandbox) -> None:
    data = os.urandom(200_000)
    sandbox.files.write("data", data)

    def get(wanted: str) -> httpx.Response:
        return httpx.get(sandbox.download_url("data"), headers={"range": f"bytes={wanted}"}, timeout=60)

    for wanted, first, last in [
        ("0-9", 0, 9),
        ("70000-150000", 70_000, 150_000),
        ("199990-", 199_990, 199_999),
        ("199990-999999", 199_990, 199_999),
        ("-5", 199_995, 199_999),
    ]:
        part = get(wanted)
        assert (part.status_code, part.headers["content-range"]) == (206, f"bytes {first}-{last}/200000")
        assert part.content == data[first : last + 1]
    beyond, several = get("200000-"), get("0-1,5-6")
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, "bytes */200000")
    assert (several.status_code, several.content) == (200, data)


def test_a_watcher_lives_through_a_pause_and_in_a_fork(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.commands.run("mkdir -p watched/a/b; echo text >watched/a/b/file")
    sandbox.pause()
    sandbox.connect()
    [child] = sandbox.fork()
    with child:
        url = f"{os.environ['E2B_SANDBOX_URL']}/filesystem.Filesystem/GetWatcherEvents"
        headers = child.connection_config.sandbox_headers
        polled = httpx.post(url, json={"watcherId": watcher._watcher_id}, headers=headers, trust_env=False)
        assert "a/b/file" in [event["name"] for event in polled.json()["events"]]
    assert {(Event.CREATE, "a"), (Event.CREATE, "a/b"), (Event.WRITE, "a/b/file")} <= set(changes(watcher))

    sandbox.files.rename("watched/a", "watched/c")
    assert changes(watcher) == [(Event.RENAME, "a"), (Event.CREATE, "c")]
    sandbox.files.remove("watched/c/b/file")
    assert changes(watcher) == [(Event.REMOVE, "c/b/file")]
    watcher.stop()


def test_a_watcher_says_when_it_has_lost_changes(sandbox):
    folder = "/dev/shm/" + "/".join(["x" * 250] * 8)
    sandbox.files.make_dir(folder)
    watcher = sandbox.files.watch_dir("/dev/shm", recursive=True)
    sandbox.commands.run("touch {1..300}", cwd=folder)
    assert 0 < len(changes(watcher)) < 300
    with pytest.raises(e2b.SandboxException, match="were lost"):
        watcher.get_new_events()
    sandbox.files.make_dir("/dev/shm/later")
    assert (Event.CREATE, "later") in changes(watcher)


async def test_changes_are_streamed(sandbox):
    sandbox = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    events = asyncio.Queue()
    watcher = await sandbox.files.watch_dir("/tmp", events.put_nowait, include_entry=True)
    await sandbox.files.write("/tmp/note", "text", metadata={"by": "test"})
    while (event := await events.get()).type != Event.WRITE:
        pass
    assert (event.name, event.entry.size, event.entry.metadata) == ("note", 4, {"by": "test"})
    assert await sandbox.files.read("/tmp/note") == "text"
    await watcher.stop()
