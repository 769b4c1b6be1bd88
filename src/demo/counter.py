"""Counts in its own memory, and shows its pid and count in a file."""

import itertools
import os
import time

for count in itertools.count():
    with open("/run/count.new", "w") as file:
        file.write(f"{os.getpid()} {count}")
    os.replace("/run/count.new", "/run/count")
    time.sleep(0.25)
