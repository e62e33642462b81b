"""The faulty job of the demo. It runs in a process of its own, and reports through a pipe."""

import logging
import math
import os
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Tuple

STORY = "PPO learns to point at a target. About once in 1,800 steps, the env returns a NaN reward."


class Progress(NamedTuple):
    mean_return: float
    skipped_updates: int


class Crash(NamedTuple):
    message: str


class Log(NamedTuple):
    message: str


def rare_nan_reward(env: Any, observation: Any, reward: float) -> Tuple[Any, float]:
    return observation, math.nan if env.total_steps % 1800 == 1500 else reward


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(Log(record.getMessage()))


def run(pipe: Connection, guarded: bool, iterations: int, folder: str) -> None:
    """Train, sending a `Progress` after each iteration. RLlib's output and files go to `folder`."""
    os.environ.update(HOME=folder, OMP_NUM_THREADS="1", RLLIB_TEST_NO_TF_IMPORT="1")
    os.environ.update(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0")  # Never join a running cluster.
    with open(os.path.join(folder, "output.log"), "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    logging.getLogger("safe_rllib").addHandler(_PipeHandler(pipe))
    import ray

    try:
        _train(pipe, guarded, iterations)
    except Exception as error:  # noqa: BLE001 - how the job dies is what the demo shows.
        pipe.send(Crash(f"{type(error).__name__}: {error}"))
    finally:
        ray.shutdown()


def _train(pipe: Connection, guarded: bool, iterations: int) -> None:
    from ray.rllib.algorithms.ppo import PPO, PPOConfig

    from safe_rllib import safe_config
    from safe_rllib.demo import toy

    config = toy.configure(
        PPOConfig().framework("torch"),
        new_stack=False,  # The stack that every release has.
        env=toy.Chase,
        env_config={"fault": rare_nan_reward},
        workers=0,
        seed=0,
        gamma=0.0,
        lr=0.002,
        train_batch_size=400,
        rollout_fragment_length=400,
        minibatch=100,
        epochs=6,
        metrics_num_episodes_for_smoothing=1,
    )
    config.model["fcnet_hiddens"] = [32]
    algorithm = PPO(safe_config(config) if guarded else config)
    for _ in range(iterations):
        result = algorithm.train()
        pipe.send(Progress(toy.mean_return(result), result.get("safe_rllib", {}).get("skipped_updates", 0)))
    algorithm.stop()
