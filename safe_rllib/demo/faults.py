"""The faults that the demo can inject, each as a change to a healthy PPO job."""

import itertools
import math
import os
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

BATCH = 400


class Fault(NamedTuple):
    story: str
    settings: Dict[str, Any]
    spoil: Optional[Callable[[Any], None]] = None  # Gets the built algorithm.


def nan_reward(env: Any, observation: Any, reward: float) -> Tuple[Any, float]:
    return observation, math.nan if env.total_steps > 3 * BATCH and env.total_steps % BATCH == 55 else reward


def nan_observation(env: Any, observation: Any, reward: float) -> Tuple[Any, float]:
    return observation * (math.nan if env.total_steps % (5 * BATCH) == 3 * BATCH + 55 else 1), reward


def die(env: Any, observation: Any, reward: float) -> Tuple[Any, float]:
    if env.env_config.worker_index and env.total_steps == 3.5 * BATCH:
        os._exit(1)
    return observation, reward


def nan_gradient(algorithm: Any) -> None:
    passes = itertools.count(1)
    weight = next(algorithm.get_policy().model.parameters())
    weight.register_hook(lambda gradient: gradient * (1 if next(passes) % 80 else math.nan))


def missing_statistic(algorithm: Any) -> None:
    policy, calls = algorithm.get_policy(), itertools.count(1)
    report = policy.extra_grad_process
    policy.extra_grad_process = lambda *args: report(*args) if next(calls) % 80 else {}


FAULTS = {
    "nan-gradient": Fault("One gradient in 80 is NaN.", {}, nan_gradient),
    "nan-reward": Fault(
        "From the fourth batch on, each holds one NaN reward.", {"env_config": {"fault": nan_reward}}
    ),
    "nan-observation": Fault("One observation in 2,000 is NaN.", {"env_config": {"fault": nan_observation}}),
    "missing-statistic": Fault(
        "One minibatch in 80 reports no grad_gnorm.", {"grad_clip": 10.0}, missing_statistic
    ),
    "dead-worker": Fault(
        "The only worker dies in every fourth batch of its life.",
        {"env_config": {"fault": die}, "workers": 1, "worker_cpus": 0, "restart_workers": True},
    ),
    "long-episodes": Fault("An episode outlasts two batches.", {"env_config": {"length": 1000}}),
}
