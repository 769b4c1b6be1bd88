"""E2B's `Volume`, with and without a sandbox."""

import pytest
from e2b import NotFoundException, Volume


def test_a_volume_is_shared_by_the_sdk_and_sandboxes_and_outlives_them(create):
    volume = Volume.create("shared")
    volume.make_dir("/in/deep", force=True)
    volume.write_file("/in/deep/größe.bin", bytes(range(256)), mode=0o600, uid=1000, gid=1000)
    sandbox = create("base", volume_mounts={"/data": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "shared", "path": "/data"}]
    sandbox.commands.run("wc -c </data/in/deep/größe.bin >/data/count")
    sandbox.kill()

    again = Volume.connect(volume.volume_id)
    assert again.read_file("/count") == "256\n"
    assert again.read_file("/in/deep/größe.bin", format="bytes") == bytes(range(256))
    assert [entry.path for entry in again.list("/", depth=2)] == ["/count", "/in", "/in/deep"]
    again.remove("/in")
    with pytest.raises(NotFoundException):
        again.get_info("/in")
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)
    assert Volume.list() == []
