"""Usage: resume.py ADDRESS CHECKPOINT FRAMEWORK. Trains on from a checkpoint of PPO."""

import sys

import ray
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.utils.framework import try_import_tf

address, checkpoint, framework = sys.argv[1:]
if framework == "tf2":
    try_import_tf()[0].enable_eager_execution()
ray.init(address=address, log_to_driver=False)
if ray.__version__.startswith("2.0."):  # There is no `from_checkpoint` yet.
    model = {"fcnet_hiddens": [16]}
    algorithm = PPO(
        {"env": "CartPole-v1", "framework": framework, "num_workers": 0, "model": model, "num_sgd_iter": 1}
    )
    algorithm.restore(checkpoint)
else:
    algorithm = PPO.from_checkpoint(checkpoint)
result = algorithm.train()
assert "safe_rllib" not in sys.modules
print("\ntrained iteration", result["training_iteration"])
