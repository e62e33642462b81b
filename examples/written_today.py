"""A script as it is written for the newest Ray. On any release: `safe-rllib run written_today.py`."""

import json

import gymnasium
import ray
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN


class Parrot(gymnasium.Env):
    """Pays 1 for repeating the bit that it shows, for ten steps."""

    def __init__(self, env_config):
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.bit = 0, int(self.np_random.integers(2))
        return self.bit, {}

    def step(self, action):
        reward = float(action == self.bit)
        self.steps, self.bit = self.steps + 1, int(self.np_random.integers(2))
        return self.bit, reward, False, self.steps == 10, {}


ray.init(address="local", num_cpus=1, include_dashboard=False)
algorithm = (
    PPOConfig()
    .environment(Parrot)
    .framework("torch")
    .debugging(seed=1)
    .env_runners(num_env_runners=0)
    .training(gamma=0.0, lr=0.01, train_batch_size_per_learner=400, minibatch_size=100, num_epochs=4)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[24]))
    .build_algo()
)
for _ in range(5):
    result = algorithm.train()

report = {
    "return": result[ENV_RUNNER_RESULTS][EPISODE_RETURN_MEAN],
    "episode length": result[ENV_RUNNER_RESULTS]["episode_len_mean"],
    "steps": int(result["num_env_steps_sampled_lifetime"]),
    "widths": sorted({len(weights) for weights in tree.flatten(algorithm.get_weights()) if weights.ndim}),
    "actions": [int(algorithm.compute_single_action(bit, explore=False)) for bit in (0, 1)],
}
print(json.dumps(report))
