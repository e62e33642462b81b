"""Usage: python benchmarks/training.py WORKLOAD [--seconds N] [--gpu]

Times whole training iterations, guarded against stock, with a second stock run as the control. Each run is a
program with a Ray of its own and the same seed, and the three share the machine in slices. A process can be
a percent faster or slower for all its life, so new ones are started until the pooled control is within 1%.
"""

import argparse
import functools
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
from typing import Any, Callable, Dict, Iterator, List

import harness
import ray
import slices
from harness import RUNS
from ray import tune
from ray.rllib.utils.framework import try_import_tf
from workloads import WORKLOADS, Workload

import safe_rllib

WARM_UP = 2  # Iterations, for tracing and for filling a replay buffer.
MOST_STARTS = 5


def train(job: Workload, is_guarded: bool, pause: Callable[[], None]) -> None:
    """Under Tune, an iteration lasts from one result to the next, so it includes Tune's own work."""

    def on_result(result: Dict[str, Any]) -> None:
        assert ("safe_rllib" in result) == is_guarded
        if result["training_iteration"] >= WARM_UP:
            pause()

    class Pauses(tune.Callback):
        def on_trial_result(self, result: Dict[str, Any], **_: Any) -> None:
            on_result(result)

    if job.framework.startswith("tf2"):
        try_import_tf()[0].enable_eager_execution()
    if is_guarded:
        safe_rllib.safe_config()
    parts = job.algorithm, job.stack, job.framework, job.settings, job.model
    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
    with ray.init(address="local", num_cpus=2, object_store_memory=2**29, **quiet):
        if job.is_tuned:
            config = harness.configure(*parts)
            with tempfile.TemporaryDirectory() as folder:
                tune.run(
                    config.algo_class, config=config, callbacks=[Pauses()], verbose=0, storage_path=folder
                )
        else:
            algorithm = harness.build(*parts)
            while True:
                on_result(algorithm.train())


def timed_rounds(job: Workload, seconds: float) -> Iterator[Dict[str, float]]:
    mains = {run: functools.partial(train, job, run == "guarded") for run in RUNS}
    with slices.started(mains) as programs:
        end = time.monotonic() + seconds
        for order in harness.rounds():
            yield slices.race({run: programs[run] for run in order})
            if time.monotonic() > end:
                break


def compare(job: Workload, seconds: float) -> Dict[str, List[float]]:
    times = {run: [] for run in RUNS}
    for _ in range(MOST_STARTS):
        for taken in timed_rounds(job, seconds):
            print(*(f"{run} {taken[run]:.3f} s" for run in RUNS), sep=", ", file=sys.stderr)
            for run in RUNS:
                times[run].append(taken[run])
        if abs(harness.ratio(times["control"], times["stock"])[0] - 1) <= 0.01:
            break
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=30, help="How long each start is timed.")
    parser.add_argument("--gpu", action="store_true", help="Update on a CUDA device.")
    arguments = parser.parse_args()
    job = WORKLOADS[arguments.workload]
    if arguments.gpu:
        job.settings["num_gpus_per_learner" if job.stack == "new" else "num_gpus"] = 1
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    os.environ.update(RAY_worker_niceness="0")  # Or they starve while three drivers warm up.
    gc.freeze()  # A full collection of the imported modules takes as long as an iteration.
    times = compare(job, arguments.seconds)
    stock = times["stock"]
    print(
        f"| `{arguments.workload}` | {ray.__version__} | {len(stock)} x {statistics.median(stock):.2f} s "
        f"| {harness.describe(times['guarded'], stock)} | {harness.ratio(times['control'], stock)[0]:.3f} |"
    )


if __name__ == "__main__":
    main()
