"""Usage: python benchmarks/env_check.py

Times what one env step gains from the value check against what it gains from Stable-Baselines3's
`VecCheckNan`, and then RLlib's sampling of CartPole, guarded against stock. Needs stable-baselines3.
"""

import gc
import itertools
from types import SimpleNamespace

import gymnasium
import harness
import numpy as np
import ray
from checks import report, seconds
from ray.rllib.algorithms.ppo import PPOConfig
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from safe_rllib.core import releases
from safe_rllib.shims.sampling._monitor import Monitor


def value_check(shape: tuple, repeats: int) -> None:
    """Both sides check an action, an observation and a reward. Ours also follows the episode."""
    frames = itertools.cycle([np.ones((1, *shape), np.float32) for _ in range(2)])
    action, reward, done = np.ones((1, 2), np.float32), np.ones(1), np.zeros(1, bool)
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(0, 1, shape)
    env.action_space = gymnasium.spaces.Box(0, 1, (2,))
    bare = DummyVecEnv([lambda: env])
    bare.step_wait = lambda: (next(frames), reward, done, [{}])
    checked, monitor = VecCheckNan(bare, raise_exception=True), Monitor(SimpleNamespace(config=PPOConfig()))

    def ours() -> None:
        monitor.check_actions(action)
        monitor.observe(0, {0: bare.step(action)[0]}, {0: 1.0}, ())

    def added(step) -> float:
        return seconds(step, repeats) - seconds(lambda: bare.step(action), repeats)

    report(
        f"Value check, {shape} floats",
        [(added(lambda: checked.step(action)), added(ours)) for _ in range(15)],
    )


def sampling(stack: str, envs: int, rounds: int = 120) -> None:
    """One worker samples in turn with and without the guards, so that only they differ."""
    settings = {
        "workers": 0,
        "envs": envs,
        "rollout_fragment_length": max(4, 50 // envs),
        "train_batch_size": 4096,
    }
    [worker] = releases.local_workers(harness.build("PPO", stack, "torch", settings))
    times = {run: [] for run in harness.RUNS}
    gc.freeze()
    for order in itertools.islice(harness.rounds(), rounds):
        for run in order:
            harness.switch(run)
            worker.sample()
            times[run].append(seconds(worker.sample, 1))
    guarded, control = (harness.describe(times[run], times["stock"]) for run in ("guarded", "control"))
    print(f"Sampling CartPole, {stack} stack, {envs} envs: guarded {guarded}, control {control}")


if __name__ == "__main__":
    value_check((4,), 1000)
    value_check((1200,), 1000)
    value_check((500, 500, 2), 50)
    ray.init(address="local", include_dashboard=False)
    for stack, envs in itertools.product(("new", "old"), (1, 16)):
        sampling(stack, envs)
