"""Linux sandboxes that fork, roll back and can be searched over.

    import forkling

    with forkling.create() as sandbox:
        sandbox.eval("x = 1")
        branches = sandbox.map(lambda fork, n: fork.value(f"x + {n}"), range(8))

`forkling.aio` has the same for asyncio, and `forkling.gym` has Gymnasium environments.
"""

from ._algorithms import beam_search, best_of_n, mcts
from ._client import Client, create, scratch
from ._diff import Diff, DiffOptions, FileChange
from ._errors import CommandError, Disconnected, EvalError, ForklingError, NotFound, SearchError
from ._guest import FileInfo, Process, RunOptions
from ._results import Completed, Execution, Result
from ._search import Budget, Node, Outcome, SearchOptions
from ._states import Annotations, Branch, Checkpoint, CreateOptions, Sandbox
from ._tree import Tree, TreeFilter, TreeNode

__all__ = [
    "Annotations",
    "Branch",
    "Budget",
    "Checkpoint",
    "Client",
    "CommandError",
    "Completed",
    "CreateOptions",
    "Diff",
    "DiffOptions",
    "Disconnected",
    "EvalError",
    "Execution",
    "FileChange",
    "FileInfo",
    "ForklingError",
    "Node",
    "NotFound",
    "Outcome",
    "Process",
    "Result",
    "RunOptions",
    "Sandbox",
    "SearchError",
    "SearchOptions",
    "Tree",
    "TreeFilter",
    "TreeNode",
    "beam_search",
    "best_of_n",
    "create",
    "mcts",
    "scratch",
]
