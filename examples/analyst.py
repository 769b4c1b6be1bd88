"""A code-interpreter backend in miniature, written against E2B's SDK and nothing of Forkling's.

Each run is one turn. The sandbox is paused between turns, so the dataframe and every variable are still
there next time, also after a restart of the server:

    pip install e2b-code-interpreter
    eval "$(forkling env)"
    python examples/analyst.py ada --csv rainfall.csv 'df.describe()'
    forkling stop; eval "$(forkling env)"
    python examples/analyst.py ada 'df.plot();'
"""

import argparse
import base64
import os
import sys
from pathlib import Path

from e2b import SandboxQuery
from e2b_code_interpreter import Sandbox


def sandbox_of(conversation: str) -> Sandbox:
    """The conversation's sandbox, resumed or new. Its metadata is all the record that is needed."""
    metadata = {"conversation": conversation}
    for known in Sandbox.list(query=SandboxQuery(metadata=metadata)).next_items():
        return Sandbox.connect(known.sandbox_id)
    return Sandbox.create(metadata=metadata, lifecycle={"on_timeout": "pause"})


def turn(sandbox: Sandbox, code: str) -> bool:
    """Prints what the code gives, saves its plots in the current folder, and says whether it succeeded."""
    execution = sandbox.run_code(code, on_stdout=lambda output: print(output.line, end=""))
    for number, result in enumerate(execution.results):
        if result.png:
            plot = Path(f"plot-{execution.execution_count}-{number}.png")
            plot.write_bytes(base64.b64decode(result.png))
            print(f"saved {plot}")
        else:
            print(result.text)
    if execution.error:
        print(execution.error.traceback, file=sys.stderr)
    return execution.error is None


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs one turn of a conversation about a table.")
    parser.add_argument("conversation", help="any name; the same name goes on where it left off")
    parser.add_argument("--csv", type=argparse.FileType("rb"), help="a table to upload and load as df")
    parser.add_argument("code", help="Python to run")
    arguments = parser.parse_args()
    if "E2B_API_URL" not in os.environ:
        parser.error('first run: eval "$(forkling env)"')

    sandbox = sandbox_of(arguments.conversation)
    try:
        if arguments.csv:
            sandbox.files.write("table.csv", arguments.csv)
            if not turn(sandbox, "import pandas; df = pandas.read_csv('table.csv')"):
                return 1
        return 0 if turn(sandbox, arguments.code) else 1
    finally:
        sandbox.pause()


if __name__ == "__main__":
    sys.exit(main())
