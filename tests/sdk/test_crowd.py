"""Many clients at once."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

# Twenty guests share one slow processor on the emulated host.
PATIENT = {"request_timeout": 300}


def client(seed, seconds):
    """Keeps its sandboxes' histories in a file in each, and returns how many answers it checked."""
    choices, histories, checked = random.Random(seed), {}, 0
    end = time.monotonic() + seconds
    while time.monotonic() < end or not checked:
        action = choices.choice(["create", "run", "run", "run", "pause", "fork", "kill"])
        if not histories or (action == "create" and len(histories) < 3):
            histories[Sandbox.create(timeout=3600, **PATIENT)] = ""
            continue
        sandbox = choices.choice(list(histories))
        if action == "run":
            word = f"{seed}.{checked},"
            histories[sandbox] += word
            answer = sandbox.connect(timeout=3600).commands.run(f"printf {word} >> log; cat log", timeout=300)
            assert answer.stdout == histories[sandbox]
            checked += 1
        elif action == "pause":
            sandbox.pause()
        elif action == "fork" and len(histories) < 3:
            (child,) = sandbox.fork(timeout=3600, **PATIENT)
            histories[child] = histories[sandbox]
        elif action == "kill":
            assert sandbox.kill()
            del histories[sandbox]
    assert all([sandbox.kill() for sandbox in histories])
    return checked


@pytest.mark.slow
def test_many_clients_get_no_wrong_answer_and_no_error(sized):
    clients, seconds = sized((20, 300), (4, 10))
    with ThreadPoolExecutor(clients) as pool:
        checked = list(pool.map(client, range(clients), [seconds] * clients))
    print(f"{sum(checked)} answers checked")
    assert min(checked) > 0
