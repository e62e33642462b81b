"""Usage: python benchmarks/value_targets.py [SEEDS]

Trains new-stack PPO on Pendulum, whose episodes all end at a time limit, with and without the correction of
value targets. Run it on a Ray from 2.36 to 2.55.
"""

import statistics
import sys

import ray
from ray.rllib.algorithms.ppo import PPOConfig

import safe_rllib

ITERATIONS = 25


def final_return(seed: int, disable: list) -> float:
    config = PPOConfig().environment("Pendulum-v1").debugging(seed=seed, log_level="ERROR")
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=20).reporting(
        metrics_num_episodes_for_smoothing=40
    )
    config.training(
        train_batch_size=2000,
        minibatch_size=250,
        num_epochs=8,
        lr=0.002,
        gamma=0.9,
        lambda_=0.95,
        vf_clip_param=1e6,
    )
    config.rl_module(model_config={"fcnet_hiddens": [32, 32]})
    algorithm = safe_rllib.safe_config(config, disable=disable).build()
    return [algorithm.train() for _ in range(ITERATIONS)][-1]["episode_reward_mean"]


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False)
    seeds = range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 5))
    for name, disable in (("stock targets", ["value_targets"]), ("corrected", [])):
        returns = [final_return(seed, disable) for seed in seeds]
        print(
            f"{name}: mean {statistics.mean(returns):.0f}, by seed {[round(own) for own in returns]}",
            flush=True,
        )
