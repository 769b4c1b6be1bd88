"""Times beam searches. The arguments are a sandbox, the code of a step, and the number of samples."""

import json
import sys
import time

import forkling

WIDTH, DEPTH, ACTIONS = 2, 3, 4
start = forkling.Client().sandbox(sys.argv[1]).checkpoint(wait=True)
samples = []
for _ in range(int(sys.argv[3]) + 1):
    began, own = time.perf_counter(), time.process_time()
    found = forkling.beam_search(
        start,
        lambda node: range(ACTIONS),
        lambda sandbox: sandbox.value("int(df['n'].iloc[0])"),
        apply=lambda sandbox, action: sandbox.value(sys.argv[2]),
        width=WIDTH,
        depth=DEPTH,
        progress=False,
    )
    seconds = [time.perf_counter() - began, time.process_time() - own]
    # Only the dataframe knows how many steps lie behind it.
    if any(node.score != node.depth for node in found.nodes):
        sys.exit(f"a step gave a wrong answer: {found.nodes}")
    samples.append([1000 * part / len(found.nodes) for part in seconds])
    start.remove_tree(keep=start)
print(json.dumps(samples[1:]))
