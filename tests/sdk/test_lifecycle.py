"""Creating, listing, pausing, forking and snapshotting sandboxes."""

import json
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from e2b import AsyncSandbox, Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def output(sandbox, command):
    return sandbox.commands.run(command).stdout.strip()


def ids(**options):
    pages, paginator = [], Sandbox.list(**options)
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    return pages


def test_listings_filter_order_and_page(create):
    tag = {"tag & more": f"{uuid.uuid4()} 100%=ü"}
    first, second, third = (create(metadata=tag).sandbox_id for _ in range(3))
    Sandbox.pause(second)
    assert ids(query=SandboxQuery(metadata=tag), limit=2) == [[third, second], [first]]
    assert ids(query=SandboxQuery(metadata=tag), order="asc") == [[first, second, third]]
    assert ids(query=SandboxQuery(metadata=tag, state=[SandboxState.PAUSED])) == [[second]]
    assert ids(query=SandboxQuery(metadata=tag, template="other")) == [[]]
    info = Sandbox.get_info(third)
    assert ids(query=SandboxQuery(metadata=tag, started_after=info.started_at)) == [[third]]
    assert (info.metadata, info.template_id, info.cpu_count, info.memory_mb) == (tag, "base", 1, 512)
    assert (Sandbox.kill(first[:10]), Sandbox.kill(first), Sandbox.kill(first)) == (False, True, False)


def test_a_time_out_kills_or_pauses_and_has_no_cap(create, eventually):
    doomed, sleeper = create(), create(lifecycle={"on_timeout": "pause"})
    doomed.set_timeout(10**9)
    assert doomed.get_info().end_at > datetime.now(UTC) + timedelta(days=11_000)
    boot = sleeper.files.read(BOOT_ID)
    for sandbox in (doomed, sleeper):
        sandbox.set_timeout(1)
    eventually(lambda: not doomed.is_running() and sleeper.get_info().state == SandboxState.PAUSED)
    with pytest.raises(SandboxNotFoundException):
        doomed.connect()
    assert not sleeper.is_running()
    assert sleeper.connect().files.read(BOOT_ID) == boot


def test_retention_counts_from_when_it_is_set_and_has_the_sdks_range(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    assert (sandbox.pause(), sandbox.pause()) == (True, False)
    assert sandbox.get_info().paused_expires_at > datetime.now(UTC) + timedelta(minutes=50)
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None
    with pytest.raises(SandboxException, match="from 3600"):
        sandbox.set_paused_retention(1)
    for _ in range(2):
        before = datetime.now(UTC)
        time.sleep(2)
        sandbox.set_paused_retention(3600)
        assert sandbox.get_info().paused_expires_at > before + timedelta(hours=1)


def test_a_reboot_keeps_the_files_and_the_memory(sandbox, forkling):
    sandbox.files.write("kept", "never synced")
    boot = sandbox.files.read(BOOT_ID)
    sandbox.pause()
    sandbox.connect(on_resume="reboot")
    assert sandbox.files.read(BOOT_ID) != boot
    checkpoints = json.loads(forkling("ls", "--checkpoints", "--json"))
    (memory,) = (found["id"] for found in checkpoints if found["sandbox"] == sandbox.sandbox_id)
    forkling("rollback", sandbox.sandbox_id, memory)
    forkling("rm", memory)
    assert (sandbox.files.read(BOOT_ID), sandbox.files.read("kept")) == (boot, "never synced")


@pytest.mark.slow
def test_a_pause_of_files_only_keeps_them_and_boots_anew_but_not_for_traffic(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "never synced")
    boot, name = sandbox.files.read(BOOT_ID), output(sandbox, "hostname; cat /etc/machine-id")
    snapshot = sandbox.create_snapshot(mode="filesystem")
    sandbox.files.write("kept", "the disk thawed")
    sandbox.pause(mode="filesystem")
    with pytest.raises(SandboxException, match="files only"):
        sandbox.files.read("kept")
    assert sandbox.get_info().state == SandboxState.PAUSED
    sandbox.connect()
    assert sandbox.files.read("kept") == "the disk thawed"
    assert sandbox.files.read(BOOT_ID) != boot
    assert output(sandbox, "hostname; cat /etc/machine-id") == name
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert copy.files.read("kept") == "never synced"
    Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_forks_of_running_and_paused_sandboxes_get_their_state_and_new_tokens(create):
    parent = create(envs={"COLOUR": "red"}, metadata={"who": "parent"})
    parent.files.write("note", "parent")
    children = parent.fork(count=2)
    parent.pause()
    children += parent.fork()
    assert parent.get_info().state == SandboxState.PAUSED
    assert len({sandbox._envd_access_token for sandbox in [parent, *children]}) == 4
    for number, child in enumerate(children):
        assert output(child, f"echo {number} $COLOUR >> note; cat note") == f"parent{number} red"
        assert child.get_info().metadata == {"who": "parent"}
        child.kill()


def test_a_snapshots_name_moves_to_its_newest_version(create):
    sandbox, name = create(envs={"A": "a", "B": "b"}), f"team/{uuid.uuid4()}"
    for version in ("one", "two"):
        sandbox.files.write("version", version)
        snapshot = sandbox.create_snapshot(name=name)
    assert snapshot.snapshot_id == f"{name}:default"
    assert Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items() == [snapshot]
    sandbox.kill()
    copy = create(snapshot.snapshot_id, envs={"B": "new"})
    assert (Sandbox.delete_snapshot(name), Sandbox.delete_snapshot(name)) == (True, False)
    assert output(copy, "echo $(cat version) $A $B") == "two a new"


def test_one_idempotency_key_makes_one_sandbox(create):
    key = str(uuid.uuid4())
    assert create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id
    with pytest.raises(SandboxException, match="different request"):
        create(idempotency_key=key, metadata={"a": "b"})


def test_metrics_are_the_guests_own(sandbox):
    before = sandbox.get_metrics()[-1]
    sandbox.commands.run("head -c 20M /dev/zero > /dev/shm/big; sleep 1")
    after = sandbox.get_metrics()[-1]
    assert 400 << 20 < after.mem_total < 512 << 20 and 9 << 30 < after.disk_total <= 10 << 30
    assert after.mem_used - before.mem_used > 15 << 20 and 0 < after.cpu_used_pct <= 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "nowhere"}, "there is no template"),
        ({"memory_mb": 1}, "128 MiB to 64 GiB"),
        ({"envs": {"A=B": "c"}}, "cannot be an environment variable"),
        ({"network": {"egress_proxy": {"address": "127.0.0.1:1"}}}, "does not support the network option"),
        ({"volume_mounts": {"/mnt": "volume"}}, "there is no volume"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_no_sandbox(options, cause):
    before = ids()
    with pytest.raises(SandboxException, match=cause):
        Sandbox.create(**options)
    assert ids() == before


@pytest.mark.slow
def test_a_client_goes_on_after_a_restart_but_is_never_silently_rolled_back(create, forkling):
    sandbox, crashed = create(), create()
    sandbox.files.write("note", "before")
    crash = "echo synced > /kept; sync; sleep 1; echo c > /proc/sysrq-trigger"
    crashed.commands.run(crash, user="root", background=True)
    while json.loads(forkling("inspect", "--json", crashed.sandbox_id))["state"] == "running":
        pass
    forkling("stop")
    forkling("ls")
    assert sandbox.files.read("note") == "before"
    assert not crashed.is_running()
    with pytest.raises(SandboxException, match="kernel panicked"):
        crashed.connect()
    assert crashed.connect(on_resume="reboot").files.read("/kept") == "synced\n"


@pytest.mark.slow
async def test_the_async_sdk_does_the_same():
    async with await AsyncSandbox.create() as sandbox:
        await sandbox.files.write("note", "parent")
        assert await sandbox.pause()
        (child,) = await sandbox.fork()
        assert (await child.commands.run("cat note")).stdout == "parent"
        assert await child.kill()
        assert await (await sandbox.connect()).is_running()
