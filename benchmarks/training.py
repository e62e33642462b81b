"""Usage: python benchmarks/training.py WORKLOAD [--seconds N]

Times whole training iterations, guarded against stock, with a second stock run as the control. The three
algorithms have one seed and take turns, in an order that rotates. After the given time, they go on until
the control is within 1%, for up to twice as long again.
"""

import argparse
import gc
import logging
import statistics
import sys
import tempfile
import threading
import time
from typing import Any, Callable, Dict, List

import harness
import ray
from harness import RUNS
from ray import tune
from ray.rllib.utils.framework import try_import_tf
from ray.util.queue import Queue
from workloads import WORKLOADS, Workload

Turn = Callable[[str], float]  # Trains one iteration of a run, and returns its seconds.


def timed(run: str, train: Callable[[], Dict[str, Any]]) -> Any:
    harness.switch(run)
    gc.collect()
    start = time.perf_counter()
    result = train()
    seconds = time.perf_counter() - start
    assert ("safe_rllib" in result) == (run == "guarded")
    return seconds, result


def in_this_process(job: Workload) -> Turn:
    algorithms = {}
    for run in RUNS:
        harness.switch(run)
        algorithms[run] = harness.build(job.algorithm, job.stack, job.framework, job.settings, job.model)
    gc.freeze()
    return lambda run: timed(run, algorithms[run].train)[0]


def under_tune(job: Workload) -> Turn:
    """Each run is a trial, which waits for its turn. The time is that of `train()` in the trial's process."""
    config = harness.configure(job.algorithm, job.stack, job.framework, job.settings, job.model)
    turns, answers = {run: Queue() for run in RUNS}, Queue()

    class Trial(config.algo_class):
        def __init__(self, config: Dict[str, Any], **keywords: Any) -> None:
            self.run = config["env_config"].pop("run")
            harness.switch(self.run)
            super().__init__(config, **keywords)
            gc.freeze()

        def train(self) -> Any:
            turns[self.run].get()
            seconds, result = timed(self.run, super().train)
            answers.put(seconds)
            return result

    def turn(run: str) -> float:
        time.sleep(0.05)  # Tune is still logging the last result.
        turns[run].put(None)
        return answers.get(timeout=300)

    space = {**config.to_dict(), "env_config": {"run": tune.grid_search(list(RUNS))}}
    keywords = {"config": space, "verbose": 0, "storage_path": tempfile.mkdtemp()}
    threading.Thread(target=tune.run, args=[Trial], kwargs=keywords, daemon=True).start()
    return turn


def compare(turn: Turn, seconds: float) -> Dict[str, List[float]]:
    for run in RUNS * 2:  # Tracing, and filling a replay buffer.
        turn(run)
    times, start = {run: [] for run in RUNS}, time.monotonic()
    for count, order in enumerate(harness.rounds(), start=1):
        for run in order:
            times[run].append(turn(run))
        print(*(f"{run} {times[run][-1]:.3f} s" for run in RUNS), sep=", ", file=sys.stderr)
        is_steady = (
            abs(statistics.median(map(float.__truediv__, times["control"], times["stock"])) - 1) <= 0.01
        )
        if count % 6 == 0 and time.monotonic() - start > seconds * (1 if is_steady else 3):
            break
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    job = WORKLOADS[arguments.workload]
    if job.framework.startswith("tf2"):
        try_import_tf()[0].enable_eager_execution()
    ray.init(
        address="local", num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
    )
    times = compare((under_tune if job.is_tuned else in_this_process)(job), arguments.seconds)
    stock = times["stock"]
    print(
        f"| `{arguments.workload}` | {ray.__version__} | {len(stock)} x {statistics.median(stock):.2f} s "
        f"| {harness.describe(times['guarded'], stock)} | {harness.ratio(times['control'], stock)[0]:.3f} |"
    )


if __name__ == "__main__":
    main()
