"""The guest's lasting Python interpreter: runs the cells that the agent sends.

Standard input starts out as a socket to the agent, carrying framed JSON. Output needs no
forwarding: descriptors 1 and 2 are pipes that the agent reads.
"""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

from _forkling import pictures
from _forkling.cells import ipython_runner, plain_runner
from _forkling.channel import INTERRUPTIBLE, channel
from _forkling.errors import MAX_VALUE, clip, describe
from _forkling.generators import RESEED_SIGNAL, Generators


class Service:
    """The loop that takes cells and answers with their outcomes."""

    def __init__(self) -> None:
        channel.open()
        stdout: Any = sys.stdout
        stdout.reconfigure(line_buffering=True)
        sys.argv = [""]
        self.generators = Generators()
        pictures.watch_libraries()
        try:
            self.run = ipython_runner()
        except ImportError:
            self.run = plain_runner()
        # The first reseed also sets OpenSSL up, which each sandbox of a template would otherwise repeat.
        self.generators.reseed()
        # Only now, so that no file in the working folder can shadow a module needed above.
        sys.path[0] = ""
        signal.signal(signal.SIGINT, channel.interrupt)
        signal.signal(RESEED_SIGNAL, self.generators.reseed)

    def run_in_notebook(self, code: str, env: dict[str, str]) -> None:
        before = {name: os.environ.get(name) for name in env}
        try:
            os.environ.update(env)
            channel.in_notebook = True
            channel.send(INTERRUPTIBLE)
            self.run(code)
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            pictures.show_figures()

    def evaluate(self, cell: dict[str, Any]) -> dict[str, object]:
        value = None
        try:
            try:
                channel.interruptible = True
                if "lasting_env" in cell:
                    os.environ.update(cell["lasting_env"])
                if "env" in cell:
                    self.run_in_notebook(cell["code"], cell["env"])
                else:
                    value = self.run(cell["code"])
            finally:
                channel.interruptible = False
        except BaseException as error:
            return {"error": describe(error)}
        return {"value": None if value is None else clip(value, MAX_VALUE)}

    def serve(self) -> None:
        channel.answer({})
        while cell := channel.receive():
            if cell["reseed"]:
                self.generators.reseed()
            evaluation = self.evaluate(cell)
            channel.flush_output()
            if channel.is_forked():
                os._exit(int("error" in evaluation))
            channel.answer(evaluation)


if __name__ == "__main__":
    Service().serve()
