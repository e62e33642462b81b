"""The faulty job of the demo. It runs in a process of its own, and reports through a pipe."""

import logging
import os
from multiprocessing.connection import Connection
from typing import Any, Dict, Iterator, NamedTuple

from safe_rllib.demo.faults import BATCH, FAULTS


class Progress(NamedTuple):
    mean_return: float
    counters: Dict[str, float]


class Crash(NamedTuple):
    message: str


class Log(NamedTuple):
    message: str


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(Log(record.getMessage()))


def run(pipe: Connection, fault: str, guarded: bool, iterations: int, folder: str) -> None:
    """Train, sending a `Progress` after each iteration. RLlib's output and files go to `folder`."""
    os.environ.update(HOME=folder, OMP_NUM_THREADS="1", RLLIB_TEST_NO_TF_IMPORT="1")
    os.environ.update(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0")  # Never join a running cluster.
    with open(os.path.join(folder, "output.log"), "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    logging.getLogger("safe_rllib").addHandler(_PipeHandler(pipe))
    import ray

    try:
        chosen = FAULTS[fault]
        for progress in train(guarded, iterations, chosen.settings, chosen.spoil):
            pipe.send(progress)
    except Exception as error:  # noqa: BLE001 - how the job dies is what the demo shows.
        pipe.send(Crash(f"{type(error).__name__}: {error}"))
    finally:
        ray.shutdown()


def train(guarded: bool, iterations: int, settings: Dict[str, Any], spoil: Any = None) -> Iterator[Progress]:
    from ray.rllib.algorithms.ppo import PPO, PPOConfig

    from safe_rllib import safe_config
    from safe_rllib.demo import toy

    healthy = {
        "env": toy.Chase,
        "workers": 0,
        "seed": 0,
        "gamma": 0.0,
        "lr": 0.002,
        "minibatch": 100,
        "epochs": 6,
    }
    healthy.update(
        train_batch_size=BATCH, rollout_fragment_length=BATCH, metrics_num_episodes_for_smoothing=1
    )
    # The old stack, which every release has.
    config = toy.configure(PPOConfig().framework("torch"), new_stack=False, **{**healthy, **settings})
    config.model["fcnet_hiddens"] = [32]
    algorithm = PPO(safe_config(config) if guarded else config)
    if spoil is not None:
        spoil(algorithm)
    try:
        for _ in range(iterations):
            result = algorithm.train()
            yield Progress(toy.mean_return(result), result.get("safe_rllib", {}))
    finally:
        algorithm.stop()
