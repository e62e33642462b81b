"""Usage: python benchmarks/training.py ALGORITHM {old,new} [OPTION ...]

Times whole training iterations on CartPole, guarded against stock, with a second stock run as the control.
The three algorithms have one seed and take turns, in an order that rotates. A ratio is the median over
the rounds, with the 95% interval of that median.
"""

import argparse
import ast
import gc
import itertools
import logging
import statistics
import sys
import time
from typing import Any, Dict, List

import numpy as np
import ray
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.framework import try_import_tf

import safe_rllib
from safe_rllib.demo import toy

RUNS = ("stock", "control", "guarded")


def switch(run: str) -> None:
    """Installing the shims empties the processor's caches, so every run does it. Stock then uninstalls."""
    safe_rllib.uninstall()
    safe_rllib.safe_config()
    if run != "guarded":
        safe_rllib.uninstall()


def build(name: str, stack: str, framework: str, settings: Dict[str, Any], model: Any = None) -> Any:
    algorithm_class = ALGORITHMS[name]()[0]
    module = __import__(algorithm_class.__module__, fromlist=["_"])
    config = getattr(module, f"{algorithm_class.__name__}Config")()
    config.framework(framework.replace("-traced", ""), eager_tracing=framework.endswith("traced"))
    common = {"env": "Pendulum-v1" if name == "SAC" else "CartPole-v1", "seed": 0, "num_gpus": 0}
    common.update(min_time_s_per_iteration=0, log_level="ERROR", worker_cpus=0)
    toy.configure(config, new_stack=stack == "new", **{**common, **settings})
    if model:
        config.rl_module(model_config=model) if stack == "new" else config.model.update(model)
    return algorithm_class(config if toy.RAY >= (2, 2) else config.to_dict())


def describe(times: List[float], stock: List[float]) -> str:
    ratios = np.divide(times, stock)
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return "{:.3f} ({:.3f} to {:.3f})".format(np.median(ratios), *np.percentile(medians, [2.5, 97.5]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm")
    parser.add_argument("stack", choices=["old", "new"])
    parser.add_argument("--framework", default="torch", choices=["torch", "tf", "tf2", "tf2-traced"])
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--set", nargs="*", default=[], help="changes to the default config")
    arguments = parser.parse_args()
    settings = {pair.partition("=")[0]: ast.literal_eval(pair.partition("=")[2]) for pair in arguments.set}

    if arguments.framework.startswith("tf2"):
        try_import_tf()[0].enable_eager_execution()
    ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    algorithms, times = {}, {run: [] for run in RUNS}
    for run in RUNS:
        switch(run)
        algorithms[run] = build(arguments.algorithm, arguments.stack, arguments.framework, settings)
        for _ in range(2):  # Tracing, and filling a replay buffer.
            algorithms[run].train()
    gc.freeze()
    for order in itertools.islice(itertools.cycle(itertools.permutations(RUNS)), arguments.rounds):
        for run in order:
            switch(run)
            gc.collect()
            start = time.perf_counter()
            result = algorithms[run].train()
            times[run].append(time.perf_counter() - start)
            assert ("safe_rllib" in result) == (run == "guarded")
        print(*(f"{run} {times[run][-1]:.3f} s" for run in RUNS), sep=", ", file=sys.stderr)
    print(
        f"Ray {ray.__version__} {arguments.algorithm} {arguments.stack} {arguments.framework} {settings}: "
        f"{statistics.median(times['stock']):.2f} s an iteration, "
        f"guarded {describe(times['guarded'], times['stock'])}, "
        f"control {describe(times['control'], times['stock'])}"
    )


if __name__ == "__main__":
    main()
