#!/usr/bin/python3
"""A Kubernetes device plugin that gives /dev/kvm and /dev/userfaultfd to pods that have no privileges.

A container's device gets the owner and the mode of the file that the plugin names, and a node's own files
are for root or for a group whose number varies. So the plugin makes files of its own, which anyone may open,
in a folder that only root can enter. That takes the capability MKNOD, and leaves the node's /dev as it is.

The messages are those of k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto.
"""

import argparse
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc  # type: ignore[import-not-found, import-untyped, unused-ignore]

DEVICES = ("kvm", "userfaultfd")
# How many pods of one node can have the devices at a time.
SLOTS = 64


def field(number: int, value: bytes | str) -> bytes:
    """Encodes a Protocol Buffers field that holds a string or a message."""
    data = value.encode() if isinstance(value, str) else value
    head = bytearray([number << 3 | 2])
    length = len(data)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head) + data


def count_fields(message: bytes) -> int:
    """Counts the fields of a message that has nothing but one repeated message."""
    count = position = 0
    while position < len(message):
        position += 1
        length = shift = 0
        while True:
            byte = message[position]
            position += 1
            length |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        position += length
        count += 1
    return count


def device_number(name: str) -> int | None:
    """None if the node's kernel lacks the device."""
    try:
        major, minor = Path("/sys/class/misc", name, "dev").read_text().split(":")
    except FileNotFoundError:
        return None
    return os.makedev(int(major), int(minor))


def make_device_files(folder: Path) -> list[Path]:
    folder.mkdir(mode=0o700, exist_ok=True)
    files = []
    for name in DEVICES:
        if (number := device_number(name)) is not None:
            new = folder / f"{name}.new"
            new.unlink(missing_ok=True)
            os.mknod(new, stat.S_IFCHR, number)
            new.chmod(0o666)
            files.append(new.replace(folder / name))
    return files


class Plugin:
    """Answers the kubelet's calls."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.making_files = threading.Lock()

    def options(self, _request: bytes, _context: grpc.ServicerContext) -> bytes:
        return b""

    def list_and_watch(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Offers no slot while the node has no KVM, so that no daemon is scheduled there."""
        offered = None
        while context.is_active():
            slots = 0 if device_number("kvm") is None else SLOTS
            if slots != offered:
                offered = slots
                print(f"offering {slots} slots" if slots else "this node has no KVM", flush=True)
                yield b"".join(field(1, field(1, str(slot)) + field(2, "Healthy")) for slot in range(slots))
            time.sleep(1)

    def allocate(self, request: bytes, _context: grpc.ServicerContext) -> bytes:
        with self.making_files:
            files = make_device_files(self.folder)
        specs = (field(1, f"/dev/{file.name}") + field(2, str(file)) + field(3, "rw") for file in files)
        container = b"".join(field(3, spec) for spec in specs)
        return field(1, container) * count_fields(request)


def serve(resource: str, plugins: Path) -> None:
    """Returns once the socket is gone, which is how a new kubelet asks plugins to register again."""
    name = resource.replace("/", "-")
    socket = plugins / f"{name}.sock"
    plugin = Plugin(plugins / name)
    # The kubelet remembers allocations across a reboot, after which a device's number may be another.
    make_device_files(plugin.folder)
    calls = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(plugin.options),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(plugin.list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(plugin.allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", calls)
    server = grpc.server(ThreadPoolExecutor(max_workers=4), handlers=[handler])
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        with grpc.insecure_channel(f"unix:{plugins / 'kubelet.sock'}") as channel:
            register = channel.unary_unary("/v1beta1.Registration/Register")
            request = field(1, "v1beta1") + field(2, socket.name) + field(3, resource)
            register(request, timeout=60, wait_for_ready=True)
        print(f"registered {resource}", flush=True)
        while socket.exists():
            time.sleep(1)
    finally:
        server.stop(grace=None).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Gives /dev/kvm and /dev/userfaultfd to pods.")
    parser.add_argument("resource", help="the name by which pods ask for the devices")
    parser.add_argument("folder", type=Path, help="the kubelet's device-plugins folder, at the node's path")
    arguments = parser.parse_args()
    try:
        while True:
            serve(arguments.resource, arguments.folder)
    except (OSError, RuntimeError, grpc.RpcError) as error:
        sys.exit(f"cannot offer {arguments.resource} to the kubelet at {arguments.folder}: {error}")


if __name__ == "__main__":
    main()
