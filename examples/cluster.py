#!/usr/bin/env python3
"""Judges on many hosts with Ray: cluster.py PROBLEM SUBMISSION...

Each node runs `sortie serve`, and `ray start` with the same SORTIE_DIR. A task talks only to the
server of its own node. Since a run leaves nothing behind, Ray may repeat it anywhere, and does so
when a node or its server is lost.
"""

import sys
import time
from pathlib import Path

import httpx
import ray

import judge

TRANSIENT = (httpx.TransportError, judge.ServerError)


@ray.remote
def judge_here(problem: judge.Json, suffix: str, source: str) -> tuple[str, judge.Result]:
    try:
        result = judge.judge(judge.Sortie(), problem, suffix, source)
    except TRANSIENT:
        # A server that restarts must not use up all the attempts meanwhile.
        time.sleep(1)
        raise
    return ray.util.get_node_ip_address(), result


def main(folder: Path, submissions: list[Path]) -> None:
    ray.init(address="auto")
    # The tasks bring the judge's code along, so the nodes need only Ray and httpx.
    ray.cloudpickle.register_pickle_by_value(judge)
    problem = ray.put(judge.load(folder))
    task = judge_here.options(max_retries=30, retry_exceptions=TRANSIENT, scheduling_strategy="SPREAD")
    pending = {task.remote(problem, file.suffix, judge.read(file)): file for file in submissions}
    while pending:
        [done], _ = ray.wait(list(pending))
        node, result = ray.get(done)
        print(judge.describe(pending.pop(done), result), node, flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
