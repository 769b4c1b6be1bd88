"""Sandboxes with the probe guest, which runs on any KVM. guest-kernel/probe/wire.rs has its protocol."""

PAGES = 256


def encode(number):
    digits = [0xC0 | number & 0x3F]
    while number := number >> 6:
        digits.insert(0, 0x80 | number & 0x3F)
    return bytes(digits)


class Probe:
    def __init__(self, api, info):
        self.api, self.id, self.path = api, info["id"], f"/sandboxes/{info['id']}"

    @classmethod
    def create(cls, api):
        options = {"template": "probe", "shape": {"memory_bytes": 128 << 20}}
        return cls(api, api.call("POST", "/sandboxes", options))

    def _command(self, letter, *numbers):
        with self.api.tunnel(f"{self.path}/console") as (stream, reader):
            stream.sendall(letter + b"".join(map(encode, numbers)))
            answer = reader.readline()
        assert answer.endswith(b"\n") and answer != b"!\n", f"{self.id} answered {answer!r} to {letter!r}"
        return answer

    def write(self, seed):
        """Fills its memory with bytes that depend on the seed, and gives their checksum."""
        self._command(b"w", 0, PAGES, seed)
        return self.checksum()

    def checksum(self):
        return self._command(b"c", 0, PAGES)

    def info(self):
        return self.api.call("GET", self.path)

    def post(self, operation, **options):
        return self.api.call("POST", f"{self.path}/{operation}", options)

    def fork(self):
        [child] = self.post("fork", count=1)
        return Probe(self.api, child)

    def remove(self):
        self.api.call("DELETE", self.path)
