"""A small Keras model whose body is made and run in whatever way a test says, and probes into it."""

import numpy as np
import pytest
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

import lab

tf = lab.try_import_tf()[1]
needs_tensorflow = pytest.mark.skipif(lab.TORCH, reason="needs --framework=tf or tf2")
MODES = [stack for stack in lab.STACKS if "old" in stack]
each_mode = pytest.mark.parametrize("stack", MODES)


def is_eager(stack):
    return lab.FRAMEWORK == "tf2" and "traced" not in stack


def dense(inputs, outputs, **keywords):
    """Its first weights do not depend on when it is built."""
    kernel = np.random.RandomState(inputs + outputs).randn(inputs, outputs) * 0.3
    return tf.keras.layers.Dense(outputs, kernel_initializer=tf.constant_initializer(kernel), **keywords)


def model(inputs, outputs):
    rows = tf.keras.Input((inputs,))
    return tf.keras.Model(rows, dense(inputs, outputs)(rows))


class Net(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **_):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.body = model_config["custom_model_config"]["make"]()
        self.head, self.critic = model(8, num_outputs), model(2, 1)

    def forward(self, input_dict, state, seq_lens):
        self.baseline = self.critic(input_dict["obs"])
        return self.model_config["custom_model_config"]["run"](self, input_dict["obs"]), state

    def value_function(self):
        return self.baseline[:, 0]


def direct(net, rows):
    return net.head(net.body(rows))


def config(stack, run=direct, make=lambda: model(2, 8), name="PPO", net=Net, **settings):
    chosen = {"custom_model": net, "custom_model_config": {"make": make, "run": run}}
    sizes = {"train_batch_size": 20, "rollout_fragment_length": 20, "min_sample_timesteps_per_iteration": 20}
    sizes.update({"minibatch": 20, "epochs": 1} if name == "PPO" else {})
    sizes.update({"min_sample_timesteps_per_iteration": 40} if name == "DQN" else {})
    return lab.config(name, stack, model=chosen, **{**sizes, **settings})


def values(policy, layer):
    session = policy.get_session()
    return lab.flat(layer.weights if session is None else session.run(layer.weights))


def moves(algorithm, pick=lambda net: net.body):
    """Whether an iteration changes the weights of a part."""
    policy = algorithm.get_policy()
    before = values(policy, pick(policy.model))
    algorithm.train()
    return not np.array_equal(before, values(policy, pick(policy.model)))


def trained(algorithm):
    algorithm.train()
    policy = algorithm.get_policy()
    return np.concatenate([values(policy, part) for part in (policy.model.body, policy.model.head)])


def line_of(function, offset=0):
    return f"{function.__code__.co_filename}, line {function.__code__.co_firstlineno + offset}"
