"""A script as it was written for Ray 2.0. On any release: `safe-rllib run written_in_2022.py`. Needs gym."""

import json

import gym
import numpy as np
import ray
from ray.rllib.agents.ppo import PPOTrainer


class Parrot(gym.Env):
    """Pays 1 for repeating the bit that it shows. It never ends by itself."""

    def __init__(self, env_config):
        self.observation_space = self.action_space = gym.spaces.Discrete(2)
        self.seed()

    def seed(self, seed=None):
        self.random = np.random.RandomState(seed)

    def reset(self):
        self.bit = self.random.randint(2)
        return self.bit

    def step(self, action):
        reward = float(action == self.bit)
        return self.reset(), reward, False, {}


ray.init(address="local", num_cpus=1, include_dashboard=False)
trainer = PPOTrainer(
    config={
        "env": Parrot,
        "framework": "torch",
        "seed": 1,
        "num_workers": 0,
        "horizon": 10,
        "gamma": 0.0,
        "lr": 0.01,
        "train_batch_size": 400,
        "sgd_minibatch_size": 100,
        "num_sgd_iter": 4,
        "model": {"fcnet_hiddens": [24]},
    }
)
for _ in range(5):
    result = trainer.train()

report = {
    "return": result["episode_reward_mean"],
    "episode length": result["episode_len_mean"],
    "steps": result["timesteps_total"],
    "widths": sorted({len(weights) for weights in trainer.get_policy().get_weights().values()}),
    "actions": [int(trainer.compute_single_action(bit, explore=False)) for bit in (0, 1)],
}
print(json.dumps(report))
