"""The work of `linux-work`. Prints a sum over the filled memory, and the bytes that it read back right."""

import os
import tempfile

import numpy
import pandas

MIB = 1 << 20

words = numpy.arange(256 * MIB // 8, dtype=numpy.int64)
total = int(pandas.Series(words[::512]).sum())
contents = words[: 64 * MIB // 8].reshape(64, -1).view(numpy.uint8)

folder = tempfile.mkdtemp(dir="/var/tmp")
for number, content in enumerate(contents):
    with open(f"{folder}/{number}", "wb") as output:
        output.write(content.data)
        output.flush()
        # Both the write and the later read must reach the disk.
        os.fsync(output.fileno())
        os.posix_fadvise(output.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

matched = 0
for number, content in enumerate(contents):
    with open(f"{folder}/{number}", "rb") as source:
        if source.read() == content.tobytes():
            matched += len(content)
print(total, matched)
