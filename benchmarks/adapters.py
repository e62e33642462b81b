"""Usage: python benchmarks/adapters.py

Times what an adapter adds to one step of a gym 0.21 env, against Shimmy, and the first `safe_config()` of a
process that has imported RLlib. Needs gym and shimmy.
"""

import time

import gym
import numpy as np
import ray.rllib.algorithms  # noqa: F401
from checks import report, seconds
from shimmy import GymV21CompatibilityV0

from safe_rllib import adapt_env, safe_config


class Still(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)
    observation = np.zeros(4, np.float32)

    def reset(self):
        return self.observation

    def step(self, action):
        return self.observation, 0.0, False, {}


def added(env) -> float:
    env.reset()
    step, bare = env.step, Still().step
    return seconds(lambda: step(0), 20_000) - seconds(lambda: bare(0), 20_000)


if __name__ == "__main__":
    start = time.perf_counter()
    safe_config()
    print(f"safe_config(): {1000 * (time.perf_counter() - start):.0f} ms")
    pairs = [(added(GymV21CompatibilityV0(env=Still())), added(adapt_env(Still()))) for _ in range(25)]
    report("Adapter, one step", pairs)
