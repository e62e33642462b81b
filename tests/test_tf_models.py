"""TensorFlow models whose layers are built late, held out of sight or cut off from the loss."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork

from safe_rllib import SafeRLlibError, safe_config

import keras_nets as nets
import lab
from keras_nets import each_mode, tf

pytestmark = nets.needs_tensorflow
GRAPH = lab.FRAMEWORK == "tf"
CREATED = "variable being created during an eager forward pass"


def lazy():
    return nets.dense(2, 8)


def saved_count(algorithm):
    return len(algorithm.get_policy().get_weights())


@each_mode
@lab.proves("late_layers", on="tf2")
def test_layer_built_on_its_first_call(build, warnings, stack):
    expected = nets.trained(build(nets.config(stack)))
    if not GRAPH:
        with pytest.raises(ValueError, match=CREATED):
            build(nets.config(stack, make=lazy))
    algorithm = build(safe_config(nets.config(stack, make=lazy)))
    assert saved_count(algorithm) == 6
    assert np.array_equal(nets.trained(algorithm), expected)
    assert not warnings()


@pytest.mark.parametrize("name", ["DQN", "APPO"])
def test_late_layers_reach_target_networks_and_evaluation(build, name):
    settings = {"evaluation_interval": 1, "evaluation_duration": 1}
    algorithm = build(safe_config(nets.config("old", make=lazy, name=name, **settings)))
    assert any(nets.moves(algorithm) for _ in range(20))
    for worker in lab.releases.local_workers(algorithm):
        policy = worker.get_policy()
        assert GRAPH or len(policy.target_model.variables()) == len(policy.model.variables())


@pytest.mark.slow
def test_late_layers_and_predict_in_a_remote_worker(build, warnings):
    def run(net, rows):
        return net.head.predict(net.body(rows))

    algorithm = build(safe_config(nets.config(nets.MODES[-1], run, lazy, workers=1)))
    assert nets.moves(algorithm)
    [actor] = lab.releases.remote_workers(algorithm)
    remote = lab.ray.get(actor.apply.remote(lambda worker: worker.get_policy().get_weights()))
    assert np.array_equal(lab.flat(remote), lab.weights(algorithm))
    assert len(warnings()) == 1


def new_layer(net, rows):
    return net.head(nets.dense(2, 8)(rows))


def new_variable(net, rows):
    return nets.direct(net, rows) * tf.Variable(1.0)


def replaced_layer(net, rows):
    net.body = layer = nets.dense(2, 8)
    return net.head(layer(rows))


@each_mode
@pytest.mark.parametrize(("run", "offset"), [(new_layer, 1), (new_variable, 1), (replaced_layer, 2)])
def test_new_layer_in_each_call(build, stack, run, offset):
    if run is new_layer and GRAPH:
        assert saved_count(build(nets.config(stack, run, make=list))) == 4
    elif run is new_layer:
        with pytest.raises(ValueError, match=CREATED):
            build(nets.config(stack, run))
    with pytest.raises(
        SafeRLlibError, match=f"(?s)forward.*{re.escape(nets.line_of(run, offset))}.*__init__"
    ):
        build(safe_config(nets.config(stack, run))).train()


@pytest.mark.slow
@pytest.mark.skipif(GRAPH, reason="a static graph is checked in the process that learns")
def test_remote_worker_names_the_line(build):
    with pytest.raises(Exception, match=re.escape(nets.line_of(new_layer, 1))):
        build(safe_config(nets.config("old", new_layer, workers=1)))


@pytest.mark.skipif(GRAPH, reason="a static graph has all its branches")
def test_layer_in_a_branch_that_setting_up_does_not_take(build):
    def run(net, rows):
        return net.head(net.body(rows) if rows.shape[0] == 1 and np.any(rows) else tf.tile(rows, [1, 4]))

    with pytest.raises(SafeRLlibError, match=r"call its build\(\)"):
        build(safe_config(nets.config("old", run, lazy))).train()


@each_mode
@lab.proves("tf_untrained", on="tf")
def test_layer_held_in_a_plain_object(build, stack):
    def config():
        def make():
            return SimpleNamespace(layers=[nets.model(2, 8)])

        return nets.config(stack, lambda net, x: net.head(net.body.layers[0](x)), make)

    stock = build(config())
    assert (saved_count(stock), nets.moves(stock, lambda net: net.body.layers[0])) == (4, GRAPH)
    with pytest.raises(SafeRLlibError, match=r"self.body.layers\[0\] is in use.*never.* saved"):
        build(safe_config(config())).train()


@each_mode
@lab.proves("tensor_misuse", on="tf")
def test_output_that_goes_through_numpy(build, stack):
    def run(net, rows):
        return net.head(net.body(rows).numpy())

    if nets.is_eager(stack):
        assert not nets.moves(build(nets.config(stack, run)))
    else:
        with pytest.raises(AttributeError, match="numpy"):
            build(nets.config(stack, run)).train()
    with pytest.raises(SafeRLlibError, match=f"(?s)numpy.*{re.escape(nets.line_of(run, 1))}.*trained"):
        build(safe_config(nets.config(stack, run))).train()


@pytest.mark.slow
@pytest.mark.skipif(not GRAPH, reason="an eager worker can call numpy()")
def test_remote_worker_names_the_line_that_calls_numpy(build):
    def run(net, rows):
        return net.head(net.body(rows).numpy())

    with pytest.raises(Exception, match=f"(?s)numpy.*{re.escape(nets.line_of(run, 1))}.*trained"):
        build(safe_config(nets.config("old", run, workers=1)))


@each_mode
def test_stopped_gradient_may_be_meant_unless_it_is_the_whole_output(build, warnings, stack):
    safe_config()
    lab.train(build(nets.config(stack, lambda net, x: net.head(tf.stop_gradient(net.body(x))))), 2)
    [warning] = warnings()
    assert "self.body gets no gradient" in warning
    with pytest.raises(SafeRLlibError, match=r"self.body, self.head gets no gradient"):
        build(nets.config(stack, lambda net, x: tf.stop_gradient(nets.direct(net, x)))).train()


@pytest.mark.skipif(GRAPH, reason="a static graph has no arrays")
def test_output_that_vanishes_into_numpy(build, warnings):
    build(safe_config(nets.config("old", lambda net, x: net.head(np.tanh(net.body(x)))))).train()
    [warning] = warnings()
    assert "self.body gets no gradient" in warning and "numpy" in warning


def test_custom_loss_that_eager_mode_ignores(build, warnings):
    class Net(nets.Net):
        def custom_loss(self, policy_loss, loss_inputs):
            return policy_loss

    build(safe_config(nets.config("old", net=Net))).train()
    assert ["never calls custom_loss" in warning for warning in warnings()] == ([] if GRAPH else [True])


class Healthy(nets.Net):
    """Dropout, batch norm, frozen and spare layers, a target network, and halves of RLlib's own model."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **_):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        layers = [tf.keras.Input((8,)), tf.keras.layers.Dropout(0.3), tf.keras.layers.BatchNormalization()]
        self.noisy = tf.keras.Sequential(layers)
        self.hidden = SimpleNamespace(frozen=nets.model(2, 8), unused=nets.model(2, 8))
        self.hidden.frozen.trainable = False
        self.spare, self.target_body = nets.model(2, 8), nets.model(2, 8)
        self.shared = [self.body]
        self.noisy.notes = {"tracked": (self.body,)}  # Keras wraps these in types of its own.
        self.inner = FullyConnectedNetwork(obs_space, action_space, 8, model_config, "inner")

    def forward(self, input_dict, state, seq_lens):
        rows = input_dict["obs"]
        self.baseline = self.critic(rows)
        fixed = self.hidden.frozen(rows) + tf.stop_gradient(self.target_body(rows))
        hidden = self.shared[0](rows) + self.inner({"obs": rows})[0] + fixed
        return self.head(self.noisy(hidden, training=not GRAPH)), state


@each_mode
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_healthy_model_is_untouched_and_raises_no_alarm(build, warnings, stack, name):
    def weights():
        tf.keras.backend.reset_uids()
        algorithm = build(nets.config(stack, name=name, net=Healthy))
        assert nets.moves(algorithm)
        return nets.values(algorithm.get_policy(), algorithm.get_policy().model.noisy)

    stock = weights()
    safe_config()
    assert np.array_equal(weights(), stock)
    assert not warnings()


@pytest.mark.parametrize("settings", [{"use_lstm": True}, {"use_attention": True}, {"free_log_std": True}])
def test_rllibs_own_models_raise_no_alarm_even_as_a_users_class(build, warnings, settings):
    class Mine(FullyConnectedNetwork):
        pass

    model = {"custom_model": Mine, "lstm_cell_size": 4, "max_seq_len": 5, **settings}
    build(safe_config(lab.config(stack=nets.MODES[-1], model=model, epochs=1))).train()
    assert not warnings()


@pytest.mark.skipif(lab.RAY < (2, 10), reason="earlier releases name their module specs otherwise")
@pytest.mark.parametrize("stack", lab.NEW_STACKS)
@pytest.mark.parametrize(
    ("is_hidden", "learners"), [(True, 0), (False, 0), pytest.param(True, 1, marks=pytest.mark.slow)]
)
def test_learner(build, warnings, stack, is_hidden, learners):
    from ray.rllib.algorithms.ppo.tf.ppo_tf_rl_module import PPOTfRLModule

    class Module(PPOTfRLModule):
        def setup(self):
            super().setup()
            self.extra = SimpleNamespace(layer=nets.model(2, 2))
            self.layer = None if is_hidden else self.extra.layer

        def _forward_train(self, batch):
            return super()._forward_train({"obs": self.extra.layer(batch["obs"])})

    algorithm = build(safe_config(lab.with_module(lab.config(stack=stack, learners=learners), Module)))
    if is_hidden:
        with pytest.raises(SafeRLlibError, match=r"self.extra.layer is in use"):
            algorithm.train()
    else:
        algorithm.train()
    algorithm.learner_group.shutdown()  # RLlib leaves that to the garbage collector, which may outlive Ray.
    assert not warnings()
