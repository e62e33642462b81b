"""Usage: python benchmarks/memory.py [ITERATIONS]

Follows the memory that safe_rllib's own lines have allocated and not freed, over a run in which every
twentieth iteration has a NaN reward: caught at the env on the old stack, and at the update on the new.
Python's `tracemalloc` does the counting.
"""

import gc
import math
import sys
import tracemalloc
from pathlib import Path

from ray.rllib.algorithms.ppo import PPO, PPOConfig

import safe_rllib
from safe_rllib.demo import toy


def held() -> int:
    gc.collect()
    package = Path(safe_rllib.__file__).parent
    ours = [tracemalloc.Filter(True, f"{package}/core/*"), tracemalloc.Filter(True, f"{package}/shims/*")]
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)


def main(iterations: int) -> None:
    safe_rllib.safe_config()
    for new_stack in (False, True):
        config = toy.configure(
            PPOConfig().framework("torch"),
            new_stack=new_stack,
            env=toy.Chase,
            env_config={
                "fault": lambda env, obs, reward: (obs, math.nan if env.total_steps % 400 == 5 else reward)
            },
            workers=0,
            train_batch_size=20,
            minibatch=20,
            epochs=1,
        )
        algorithm, sizes = PPO(safe_rllib.safe_config(config, disable=["env_values"] * new_stack)), []
        tracemalloc.start()
        for iteration in range(1, iterations + 1):
            result = algorithm.train()
            if iteration % (iterations // 4) == 0:
                sizes.append(f"{held():,} bytes at {iteration}")
        tracemalloc.stop()
        print("New" if new_stack else "Old", "stack:", ", ".join(sizes), result["safe_rllib"])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
