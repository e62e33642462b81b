"""What only TensorFlow can show: Keras's moving statistics, loss scaling, and the names of variables."""

import numpy as np
import pytest
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from safe_rllib import safe_config
from safe_rllib.core.sessions import Runner

import lab

pytestmark = pytest.mark.skipif(lab.TORCH, reason="needs --framework=tf or tf2")
old_stacks = pytest.mark.parametrize("stack", [stack for stack in lab.STACKS if "old" in stack])
needs_eager_mode = pytest.mark.skipif(lab.FRAMEWORK != "tf2", reason="a static graph is fed with arrays")
needs_sessions = pytest.mark.skipif(lab.FRAMEWORK != "tf", reason="only a static graph has sessions")
tf = lab.try_import_tf()[1]


class Normalized(TFModelV2):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        inputs = tf.keras.Input((2,))
        hidden = tf.keras.layers.BatchNormalization()(inputs)
        self.network = tf.keras.Model(inputs, [tf.keras.layers.Dense(size)(hidden) for size in (4, 1)])

    def forward(self, input_dict, state, seq_lens):
        logits, self.value = self.network(input_dict["obs"], training=True)
        return logits, state

    def value_function(self):
        return self.value[:, 0]


@pytest.mark.skipif(lab.FRAMEWORK != "tf2", reason="a static graph never runs Keras's updates")
@old_stacks
def test_moving_statistics_are_put_back(build, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack, model={"custom_model": Normalized}))
    policy, batch = algorithm.get_policy(), lab.sample(algorithm)
    start = lab.flat(policy.model.network.non_trainable_variables)
    policy.learn_on_batch(batch.copy())
    assert not np.array_equal(start, lab.flat(policy.model.network.non_trainable_variables))

    before = lab.weights(algorithm)
    batch["obs"][0] = np.nan
    policy.learn_on_batch(batch)
    assert np.array_equal(before, lab.weights(algorithm))


@pytest.mark.skipif(lab.FRAMEWORK != "tf2", reason="Keras's loss scaling needs eager mode")
@old_stacks
def test_routine_overflow_of_a_loss_scale_is_no_fault(build, warnings, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    policy, batch, before = algorithm.get_policy(), lab.sample(algorithm), lab.weights(algorithm)
    scaled = tf.keras.mixed_precision.LossScaleOptimizer(policy._optimizer, initial_scale=4)
    policy._optimizer, policy._optimizers = scaled, [scaled]
    batch["advantages"][0] = np.inf
    for expected_scale, expected_warnings in ((2, 0), (1, 0), (1, 1)):
        policy.learn_on_batch(batch.copy())
        assert (float(scaled.loss_scale), len(warnings())) == (expected_scale, expected_warnings)
    assert np.array_equal(before, lab.weights(algorithm))


@needs_eager_mode
@lab.proves("tf_inputs", on="tf2")
def test_inputs_become_the_same_tensors():
    from ray.rllib.policy.eager_tf_policy import _convert_to_tf
    from ray.rllib.policy.sample_batch import SampleBatch

    columns = {kind: np.ones((2, 3), kind) for kind in ("bool", "uint8", "int64", "float32", "float64")}
    batch = SampleBatch({**columns, "nested": {"tensor": tf.ones(2), "strided": np.arange(4)[::2]}})
    calls = [(batch,), (None,), (True,), (7,), (2**40,), (7, tf.int64), (tf.constant(7), tf.int64)]
    stock = [_convert_to_tf(*call) for call in calls]
    safe_config()
    assert repr([_convert_to_tf(*call) for call in calls]) == repr(stock)


@needs_eager_mode
@lab.proves("tf_inputs", on="tf2")
@pytest.mark.skipif(not (2, 6) <= lab.RAY < (2, 38), reason="the shim leaves the minibatches alone")
@pytest.mark.parametrize("rows", [2, 5, 7])
def test_a_learner_gets_the_same_minibatches(rows):
    from ray.rllib.policy.sample_batch import SampleBatch
    from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator

    def minibatches():
        np.random.seed(0)
        kinds = ("bool", "uint8", "int64", "float16", "float64", "complex64")
        columns = {kind: tf.cast(tf.range(5), kind) for kind in kinds}
        nested = {"tensor": tf.eye(5), "array": np.arange(5), "text": tf.constant(list("abcde"))}
        batch = SampleBatch({**columns, "obs": nested}).as_multi_agent()
        for minibatch in MiniBatchCyclicIterator(batch, rows, 2):
            own = minibatch.policy_batches["default_policy"]
            assert not np.shares_memory(own["obs"]["array"], nested["array"])
            with tf.GradientTape() as tape:  # As in a loss.
                tape.watch(own["float64"])
                first = own["float64"][0:1]
            yield repr(dict(own)), repr(tape.gradient(first, own["float64"]))

    stock = list(minibatches())
    safe_config()
    assert stock and list(minibatches()) == stock


@needs_sessions
@lab.proves("tf_actions", on="tf")
@pytest.mark.parametrize("model", [{}, {"use_lstm": True, "lstm_use_prev_reward": True, "lstm_cell_size": 4}])
def test_a_static_graph_samples_the_same_rows(build, model):
    def rows(*disable):
        algorithm = build(safe_config(lab.config(model=model), disable=disable))
        batch, policy = lab.sample(algorithm), algorithm.get_policy()
        inputs = np.ones(2, "float32"), policy.get_initial_state()
        greedy = [policy.compute_single_action(*inputs, prev_reward=0.0, explore=False) for _ in range(2)]
        return [batch[key].tolist() for key in ("actions", "action_logp", "advantages")], repr(greedy)

    assert rows() == rows("tf_actions")


@needs_sessions
def test_repeated_runs_give_what_the_session_gives_and_still_check_shapes():
    def runs(run):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            rows = tf.compat.v1.placeholder("float32", (None, 2))
            noisy = rows + tf.random.normal((1, 2), seed=1)
            fetches = (tf.no_op(), {"sum": tf.reduce_sum(noisy), "twice": [noisy, noisy], "none": {}})
            results = [run(session, fetches, feed_dict={rows: np.ones((count, 2))}) for count in (1, 1, 3)]
            with pytest.raises(ValueError, match="Cannot feed value of shape"):
                run(session, fetches, feed_dict={rows: np.ones((1, 1))})
        return [(type(leaf), repr(leaf)) for leaf in lab.tree.flatten(results)]

    assert runs(Runner()) == runs(tf.compat.v1.Session.run)


@pytest.mark.skipif(lab.FRAMEWORK != "tf", reason="only a static graph saves variables by name")
def test_graph_has_the_same_variables_and_can_be_exported(build, tmp_path):
    stock = build(lab.config()).get_policy()
    guarded = build(safe_config(lab.config())).get_policy()
    names = [list(policy.get_state()["_optimizer_variables"]) for policy in (stock, guarded)]
    assert names[0] == names[1]
    assert not [op for op in guarded.get_session().graph.get_operations() if "PyFunc" in op.type]
    guarded.export_model(str(tmp_path / "model"))
    assert list(tmp_path.glob("model/saved_model.pb"))


@lab.proves("tf_total_loss", on="tf2")
@pytest.mark.parametrize("stack", lab.NEW_STACKS)
def test_learner_changes_its_weights(build, stack):
    def learns():
        sizes = {"train_batch_size": 20, "rollout_fragment_length": 20, "minibatch": 20, "epochs": 1}
        algorithm = build(lab.config(stack=stack, min_sample_timesteps_per_iteration=0, **sizes))
        before = lab.weights(algorithm)
        algorithm.train()
        return not np.array_equal(before, lab.weights(algorithm))

    assert learns() != lab.has_fault("tf_total_loss")
    safe_config()
    assert learns()
