"""What the benchmarks share: three runs that take turns, and the ratio of their times."""

import itertools
from typing import Any, Dict, Iterator, List, Tuple

import numpy as np
import torch
from ray.rllib.algorithms.registry import ALGORITHMS

import safe_rllib
from safe_rllib.demo import toy

RUNS = ("stock", "control", "guarded")

torch.set_num_threads(1)  # More would contend with Ray's own processes, and drown the differences.


def rounds() -> Iterator[Tuple[str, ...]]:
    """The order of the runs in each round."""
    return itertools.cycle(itertools.permutations(RUNS))


def switch(run: str) -> None:
    """Installing the shims empties the processor's caches, so every run does it. Stock then uninstalls."""
    safe_rllib.uninstall()
    safe_rllib.safe_config()
    if run != "guarded":
        safe_rllib.uninstall()


def configure(name: str, stack: str, framework: str, settings: Dict[str, Any], model: Any = None) -> Any:
    algorithm_class = ALGORITHMS[name]()[0]
    module = __import__(algorithm_class.__module__, fromlist=["_"])
    config = getattr(module, f"{algorithm_class.__name__}Config")()
    config.framework(framework.replace("-traced", ""), eager_tracing=framework.endswith("traced"))
    common = {"env": "Pendulum-v1" if name == "SAC" else "CartPole-v1", "seed": 0, "num_gpus": 0}
    common.update(min_time_s_per_iteration=0, log_level="ERROR", worker_cpus=0)
    toy.configure(config, new_stack=stack == "new", **{**common, **settings})
    if model:
        config.rl_module(model_config=model) if stack == "new" else config.model.update(model)
    return config


def build(name: str, stack: str, framework: str, settings: Dict[str, Any], model: Any = None) -> Any:
    config = configure(name, stack, framework, settings, model)
    return config.algo_class(config if toy.RAY >= (2, 2) else config.to_dict())


def ratio(times: List[float], stock: List[float]) -> Tuple[float, float, float]:
    """The median over the rounds, and the 95% interval of that median."""
    ratios = np.divide(times, stock)
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return (np.median(ratios), *np.percentile(medians, [2.5, 97.5]))


def describe(times: List[float], stock: List[float]) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*ratio(times, stock))
