"""PPO meets a NaN reward in its second batch and trains on. Without `safe_config()` it does not."""

import math

from ray.rllib.algorithms.ppo import PPOConfig

from safe_rllib import safe_config
from safe_rllib.demo import toy


def glitch(env, observation, reward):
    return observation, math.nan if env.total_steps == 500 else reward


safe_config()

config = PPOConfig().framework("torch").environment(toy.Chase, env_config={"fault": glitch})
toy.configure(config, new_stack=False, workers=0, train_batch_size=400, epochs=4, lr=0.001, gamma=0.0)
algorithm = config.build()
for _ in range(6):
    result = algorithm.train()
    print(f"return {toy.mean_return(result):6.2f}", result["safe_rllib"])
