"""Keras's `predict` and `predict_on_batch` inside a model's `forward`."""

import contextlib
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from safe_rllib import SafeRLlibError, safe_config

import keras_nets as nets
import lab
from keras_nets import each_mode, tf

pytestmark = nets.needs_tensorflow


def predict(net, rows):
    return net.head(net.body.predict(rows, verbose=0))


def predict_on_batch(net, rows):
    return net.head(net.body.predict_on_batch(rows))


STOCK_ERRORS = {
    predict: "specify the `steps`|variable being created",
    predict_on_batch: "feed a value for placeholder|IteratorGetNext|inside a `tf.function`|variable being",
}


@each_mode
@lab.proves("keras_predict", on="tf")
def test_trains_bit_for_bit_like_a_direct_call(build, warnings, stack):
    expected = nets.trained(build(nets.config(stack)))
    for run, message in STOCK_ERRORS.items():
        with pytest.raises(Exception, match=message):
            build(nets.config(stack, run)).train()
    safe_config()
    for run in STOCK_ERRORS:
        assert np.array_equal(nets.trained(build(nets.config(stack, run))), expected)
    assert len(warnings()) == 2
    assert nets.line_of(predict, 1) in warnings()[0] and nets.line_of(predict_on_batch, 1) in warnings()[1]


@each_mode
def test_frozen_model_stays_frozen_and_lets_gradients_through(build, warnings, stack):
    def make():
        frozen = nets.model(8, 8)
        frozen.trainable = False
        return [nets.model(2, 8), frozen]

    safe_config()
    algorithm = build(nets.config(stack, lambda net, x: net.head(net.body[1].predict(net.body[0](x))), make))
    assert not nets.moves(algorithm, lambda net: net.body[1])
    assert nets.moves(algorithm, lambda net: net.body[0])
    assert len(warnings()) == 1


@pytest.mark.skipif(lab.FRAMEWORK != "tf2", reason="a static graph has no arrays")
def test_frozen_model_on_plain_observations_still_returns_arrays(build):
    def make():
        rows = tf.keras.Input((2,))
        return tf.keras.Model(rows, nets.dense(2, 8, trainable=False)(rows))

    def run(net, rows):
        return net.head(np.tanh(net.body.predict_on_batch(rows)).astype("float32"))

    assert nets.moves(build(safe_config(nets.config("old", run, make))), lambda net: net.head)


@each_mode
def test_lists_and_dicts_go_in_and_out(build, stack):
    def make():
        left, right = tf.keras.Input((1,)), tf.keras.Input((1,))
        by_name = tf.keras.Model({"l": left, "r": right}, [nets.dense(1, 4)(left), nets.dense(1, 4)(right)])
        pair = [tf.keras.Input((4,)), tf.keras.Input((4,))]
        return [by_name, tf.keras.Model(pair, {"joined": tf.keras.layers.Concatenate()(pair)})]

    def run(net, rows):
        pair = net.body[0].predict({"l": rows[:, :1], "r": rows[:, 1:]}, batch_size=7)
        return net.head(net.body[1].predict(x=pair, steps=1)["joined"])

    assert nets.moves(build(safe_config(nets.config(stack, run, make))), lambda net: net.body[0])


@pytest.mark.parametrize(
    ("run", "named"),
    [
        (lambda net, x: net.body.predict(x, callbacks=[tf.keras.callbacks.Callback()]), "callbacks"),
        (lambda net, x: net.body.predict(x, steps=3), "steps=3"),
        (lambda net, x: net.body.predict(row for row in [x]), "a generator as its input"),
    ],
)
def test_arguments_that_one_call_cannot_honour(build, run, named):
    with pytest.raises(SafeRLlibError, match=f"predict with {named} at {re.escape(nets.line_of(run))}"):
        build(safe_config(nets.config("old", run)))


def test_keras_is_as_ever_outside_the_passes(build):
    kinds = set()

    def outside(net):
        with net.context():
            kinds.add(type(net.outsider.predict_on_batch(np.ones((1, 2), "float32"))))

    class Net(nets.Net):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.outsider = nets.model(2, 1)
            outside(self)

    def run(net, rows):
        thread = threading.Thread(target=outside, args=[net])
        if lab.FRAMEWORK == "tf2":
            thread.start()
            thread.join()
        return predict(net, rows)

    algorithm = build(safe_config(nets.config("old", run, net=Net)))
    algorithm.train()
    policy = algorithm.get_policy()
    with policy.get_session().as_default() if policy.get_session() else contextlib.nullcontext():
        outside(policy.model)
    assert kinds == {np.ndarray}


@each_mode
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_result_that_goes_through_numpy_is_caught(build, stack, name):
    def run(net, rows):
        hidden = net.body.predict(rows)
        net.baseline = net.critic(hidden[:, :2]) if name == "DQN" else net.baseline
        return net.head(np.tanh(hidden))

    line = nets.line_of(run, 1 if nets.is_eager(stack) else 3)
    with pytest.raises(SafeRLlibError, match=f"(?s){re.escape(line)}.*numpy.*trained"):
        build(safe_config(nets.config(stack, run, name=name))).train()


@each_mode
def test_dqn_whose_value_head_and_target_network_predict(build, warnings, stack):
    class Net(nets.Net):
        def forward(self, input_dict, state, seq_lens):
            self.baseline = self.critic.predict_on_batch(input_dict["obs"])
            return predict(self, input_dict["obs"]), state

    assert nets.moves(build(safe_config(nets.config(stack, name="DQN", net=Net))))
    assert all("Change that line" in warning for warning in warnings())


@each_mode
def test_unbuilt_models_that_predict_in_the_value_function_are_saved(build, tmp_path, stack):
    class Critic(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.out = nets.dense(2, 1)

        def call(self, rows):
            return self.out(rows)

    class Net(nets.Net):
        def forward(self, input_dict, state, seq_lens):
            self.rows = input_dict["obs"]
            return self.head(self.body[0].predict(self.rows)), state

        def value_function(self):
            return self.body[1].predict_on_batch(self.rows)[:, 0]

    def config():
        return nets.config(stack, make=lambda: [tf.keras.Sequential([nets.dense(2, 8)]), Critic()], net=Net)

    safe_config()
    algorithm, restored = build(config()), build(config())
    assert nets.moves(algorithm, lambda net: net.body[1])
    restored.restore(lab.save(algorithm, tmp_path))
    assert np.array_equal(lab.weights(restored), lab.weights(algorithm))


@each_mode
def test_dqn_leaves_a_frozen_model_alone(build, stack):
    def make():
        frozen = nets.model(2, 8)
        frozen.trainable = False
        return frozen

    algorithm = build(safe_config(nets.config(stack, predict, make, name="DQN")))
    assert not nets.moves(algorithm) and nets.moves(algorithm, lambda net: net.head)


@pytest.mark.skipif(lab.FRAMEWORK != "tf2", reason="the example covers a static graph")
@each_mode
def test_custom_loss_that_calls_forward_itself(build, stack):
    from ray.rllib.algorithms.ppo import PPO
    from ray.rllib.algorithms.ppo.ppo_tf_policy import PPOTF2Policy

    class Policy(PPOTF2Policy):
        def loss(self, model, dist_class, train_batch):
            super().loss(model, dist_class, train_batch)
            return tf.reduce_sum(model.forward({"obs": train_batch["obs"]}, [], None)[0] ** 2)

    class Mine(PPO):
        @classmethod
        def get_default_policy_class(cls, config):
            return Policy

    assert nets.moves(build(safe_config(nets.config(stack, predict_on_batch)), Mine))


@pytest.mark.slow
@pytest.mark.skipif(not (2, 7) <= lab.RAY <= (2, 10), reason="the program is written for Ray 2.7")
def test_reported_program_trains_under_tune_with_a_remote_worker(local_ray):
    example = Path(__file__).parents[1] / "examples" / "keras_predict_in_dqn.py"
    address = lab.ray._private.worker.global_worker.gcs_client.address
    command = [sys.executable, example, "--framework", lab.FRAMEWORK, "--address", address]
    output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=280).stdout
    moved = [float(number) for number in re.findall(r"weights moved by up to (\S+)", output)]
    assert len(moved) == 2 and min(moved) > 0
