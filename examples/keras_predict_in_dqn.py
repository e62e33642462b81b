"""Usage: python examples/keras_predict_in_dqn.py [--framework tf|tf2] [--stock]

Multi-agent DQN under Tune, with a Keras model that calls `predict` and a custom loss that calls `forward`.
With `--stock` it fails while the policies are built. Written for Ray 2.7 and TensorFlow 2.11.
"""

import argparse
import tempfile

import numpy as np
import ray
import tensorflow as tf
import tree
from ray import tune
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.policy.policy import PolicySpec

from safe_rllib import safe_config

PLAYERS = ("left", "right")


class Predictor(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **_):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        observations = tf.keras.Input(obs_space.shape)
        hidden = tf.keras.layers.Dense(16, "tanh", name="keras_hidden")(observations)
        self.network = tf.keras.Model(
            observations, tf.keras.layers.Dense(num_outputs, name="keras_out")(hidden)
        )

    def forward(self, input_dict, state, seq_lens):
        return self.network.predict(input_dict["obs"], verbose=0), state

    def custom_loss(self, policy_loss, loss_inputs):
        outputs, _ = self.forward({"obs": loss_inputs["obs"]}, [], None)
        return [loss + 0.01 * tf.reduce_mean(outputs**2) for loss in policy_loss]


class ReportMovement(DefaultCallbacks):
    """Adds to each result how far each policy's Keras weights have come."""

    def on_algorithm_init(self, *, algorithm, **_):
        self.start = {player: keras_weights(algorithm.get_policy(player)) for player in PLAYERS}

    def on_train_result(self, *, algorithm, result, **_):
        now = {player: keras_weights(algorithm.get_policy(player)) for player in PLAYERS}
        result["moved"] = {
            player: float(np.abs(now[player] - self.start[player]).max()) for player in PLAYERS
        }


def keras_weights(policy):
    weights, session = policy.model.network.weights, policy.get_session()
    return np.concatenate([np.ravel(w) for w in tree.flatten(session.run(weights) if session else weights)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", default="tf2", choices=["tf", "tf2"])
    parser.add_argument("--stock", action="store_true", help="leave the guards off")
    parser.add_argument("--address", default="local", help="of a running Ray cluster")
    arguments = parser.parse_args()
    if not arguments.stock:
        safe_config()

    ray.init(address=arguments.address)
    config = (
        DQNConfig()
        .environment(make_multi_agent("CartPole-v1"), env_config={"num_agents": 2}, disable_env_checking=True)
        .framework(arguments.framework, eager_tracing=False)
        .rollouts(num_rollout_workers=1)
        .training(model={"custom_model": Predictor}, num_steps_sampled_before_learning_starts=40)
        .multi_agent(
            policies={player: PolicySpec() for player in PLAYERS},
            policy_mapping_fn=lambda agent, *_, **__: PLAYERS[agent],
        )
        .reporting(min_sample_timesteps_per_iteration=50, min_time_s_per_iteration=0)
        .callbacks(ReportMovement)
    )
    with tempfile.TemporaryDirectory() as folder:
        stop = {"training_iteration": 2}
        [trial] = tune.run("DQN", config=config, stop=stop, storage_path=folder, verbose=0).trials
    for player, distance in trial.last_result["moved"].items():
        print(f"Policy {player}: its Keras weights moved by up to {distance:.3g}")


if __name__ == "__main__":
    main()
