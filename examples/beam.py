"""Finds a schedule of learning rates by beam search, and compares its time with replaying each path.

The state is a neural network in the middle of its training, which exists only in the guest's memory.
A fork goes on from there. Without forks, a candidate must first repeat the training that led to its parent.

    python examples/beam.py [DEPTH]
"""

import sys
import time

import forkling

WIDTH, RATES = 2, [0.2, 0.5]
DEPTH = int(sys.argv[1]) if sys.argv[1:] else 8
NETWORK = """
import numpy as np
random = np.random.default_rng(0)
x = random.uniform(-2, 2, (256, 2))
y = np.sin(2 * x[:, :1]) * x[:, 1:]
first = [random.normal(0, 0.7, shape) for shape in [(2, 16), (16,), (16, 1)]]

def restart():
    global w, b, v
    w, b, v = (part.copy() for part in first)

def train(rate):
    global w, b, v
    for _ in range(300):
        hidden = np.tanh(x @ w + b)
        error = (hidden @ v - y) / len(x)
        back = error @ v.T * (1 - hidden**2)
        w, b, v = w - rate * x.T @ back, b - rate * back.sum(0), v - rate * hidden.T @ error

def loss():
    return float(np.mean((np.tanh(x @ w + b) @ v - y) ** 2))

restart()
"""


def train(sandbox: forkling.Sandbox, rate: float) -> None:
    sandbox.value(f"train({rate})")


def score(sandbox: forkling.Sandbox) -> float:
    return -float(sandbox.value("loss()"))


def replay(sandbox: forkling.Sandbox, node: forkling.Node) -> float:
    """In the one sandbox, so that replaying pays for no fork and no start."""
    sandbox.value("restart()")
    for rate in node.path:
        train(sandbox, rate)
    return score(sandbox)


with forkling.scratch() as client:
    sandbox = client.create()
    sandbox.value(NETWORK)
    # One step at a time on both sides.
    found = forkling.beam_search(
        sandbox, lambda node: RATES, score, apply=train, width=WIDTH, depth=DEPTH, parallel=1
    )
    print(f"best rates: {found.best.path}, with a loss of {-found.best.score:.4f}")

    began = time.monotonic()
    nodes = [node for node in found.nodes if node.error is None]
    agree = [replay(sandbox, node) for node in nodes] == [node.score for node in nodes]
    seconds = time.monotonic() - began
    print(f"forking:   {found.seconds:.1f} s, for {len(nodes)} rounds of training")
    print(f"replaying: {seconds:.1f} s, for {sum(node.depth for node in nodes)}")
    scores = "the same" if agree else "other"
    print(f"replaying takes {seconds / found.seconds:.2f} times as long, and gives {scores} scores")
