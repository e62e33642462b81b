"""The gradient guard, on each stack of the framework under test."""

import contextlib
import math
import time

import numpy as np
import pytest

from safe_rllib import SafeRLlibError, safe_config, uninstall
from safe_rllib.demo.toy import RAY, configure, mean_return

import lab
from lab import BadRewards, each_stack

MARK = 0.125  # A reward that makes the loss of `exploding` huge.


def has_stack(name, stack):
    first_release = {"PPO": (2, 4), "APPO": (2, 7), "IMPALA": (2, 7), "DQN": (2, 40), "SAC": (2, 40)}
    if "old" in stack:
        return name != "DQN" or RAY < (2, 43)  # Stock RLlib cannot build it later.
    return first_release[name] <= RAY


def proving_its_guard(stack):
    policies = {"torch": "torch_policy", "tf": "tf_graph", "tf2": "tf_eager"}
    learners = "torch_learner" if lab.TORCH else "tf_learner"
    guard = learners if "new" in stack else policies[lab.FRAMEWORK]
    return pytest.param(stack, marks=lab.proves(f"{guard}_gradients", on=lab.FRAMEWORK))


def algorithms(*names):
    cases = [(name, stack) for name in names for stack in lab.STACKS if has_stack(name, stack)]
    return pytest.mark.parametrize(("name", "stack"), cases)


def exploding(config):
    """A PPO class whose loss is finite, but 1e28 times too large, on a batch with a reward of `MARK`."""

    def scaled(loss, batch):
        if lab.TORCH:
            return loss * (1 + 1e28 * (batch["rewards"] == MARK).any().float())
        tf = lab.try_import_tf()[1]
        return loss * (1 + 1e28 * tf.cast(tf.reduce_any(tf.equal(batch["rewards"], MARK)), tf.float32))

    if not config.exploration_config:
        method = "compute_loss_for_module" if RAY >= (2, 6) else "compute_loss_per_module"
        base = config.get_default_learner_class()

        def loss(self, *args, **kwargs):
            loss, batch = getattr(base, method)(self, *args, **kwargs), (*args[1:2], kwargs.get("batch"))[0]
            is_dict = isinstance(loss, dict)
            return (
                {**loss, "total_loss": scaled(loss["total_loss"], batch)} if is_dict else scaled(loss, batch)
            )

        configure(config, new_stack=True, learner_class=type("ExplodingLearner", (base,), {method: loss}))
        return config.algo_class

    class ExplodingPPO(config.algo_class):
        @classmethod
        def get_default_policy_class(cls, settings):
            class ExplodingPolicy(
                config.algo_class.get_default_policy_class(*[None] * (RAY < (2, 2)), settings)
            ):
                def loss(self, model, dist_class, batch):
                    return scaled(super().loss(model, dist_class, batch), batch)

            return ExplodingPolicy

    return ExplodingPPO


@lab.proves("supervision")
@algorithms("PPO", "DQN", "SAC")
def test_healthy_run_is_bit_identical_to_stock(build, warnings, name, stack):
    def run():
        algorithm = build(lab.config(name, stack, grad_clip=0.5))
        return lab.train(algorithm, 2), lab.snapshot(algorithm)

    _, stock = run()
    if not np.array_equal(stock, run()[1]):
        assert name != "PPO"
        pytest.skip("stock RLlib does not repeat this run itself")
    safe_config(disable=["value_targets"])  # It corrects a result.
    result, guarded = run()
    assert np.array_equal(stock, guarded)
    assert lab.skipped(result) == 0
    assert not warnings()


@pytest.mark.parametrize("stack", [proving_its_guard(stack) for stack in lab.STACKS])
def test_only_stock_is_ruined_by_a_gradient_whose_square_overflows(build, stack):
    def fresh(*disable):
        sizes = {"train_batch_size": 20, "rollout_fragment_length": 20, "minibatch": 10, "epochs": 1}
        config = lab.config(
            stack=stack, fault=BadRewards(on=True, reward=MARK, every=1), grad_clip=None, **sizes
        )
        config.min_sample_timesteps_per_iteration = 0
        lab.unguarded_env(config, *disable)
        return build(config, exploding(config))

    safe_config()
    algorithm = fresh()
    before = lab.weights(algorithm)
    assert lab.skipped(algorithm.train()) > 0
    assert np.array_equal(before, lab.weights(algorithm))
    assert np.isfinite(lab.snapshot(algorithm)).all()

    uninstall()
    if not lab.TORCH and "new" in stack and lab.has_fault("tf_total_loss"):  # Stock has no gradients at all.
        safe_config(disable=["tf_learner_gradients"])
    algorithm = fresh("tf_learner_gradients")
    with contextlib.suppress(ValueError):
        algorithm.train()
    assert not np.isfinite(lab.snapshot(algorithm)).all()


@each_stack
@pytest.mark.parametrize(
    ("reward", "grad_clip"), [(math.nan, None), (math.nan, 0.5), (MARK, None), (MARK, 0.5)]
)
def test_bad_update_changes_nothing_and_the_next_one_trains(build, warnings, stack, reward, grad_clip):
    safe_config()
    fault = BadRewards(reward=reward)
    config = lab.config(stack=stack, fault=fault, grad_clip=grad_clip)
    if "new" in stack:
        config.grad_clip_by = "value"  # The kind that hides an infinity.
    algorithm = build(config, exploding(config))
    assert lab.skipped(algorithm.train()) == 0
    before = lab.snapshot(algorithm)

    fault.on = True
    skipped = lab.skipped(algorithm.train())
    assert skipped in (4, 5)  # Some releases pad the last epoch with a minibatch.
    assert np.array_equal(before, lab.snapshot(algorithm))
    [warning] = warnings()
    assert "'default_policy'" in warning
    assert ("'rewards' holds nan" if math.isnan(reward) else "square overflows") in warning

    fault.on = False
    assert lab.skipped(algorithm.train()) == skipped
    assert np.isfinite(lab.snapshot(algorithm)).all()
    assert not np.array_equal(before, lab.snapshot(algorithm))


@each_stack
def test_run_with_rare_nan_rewards_learns(build, stack):
    safe_config()
    config = lab.config(stack=stack, fault=BadRewards(on=True, every=800), gamma=0.0, minibatch=100, epochs=4)
    config.train_batch_size = config.rollout_fragment_length = 200
    config.metrics_num_episodes_for_smoothing = 20
    result = lab.train(build(config), 16)
    assert lab.skipped(result) > 0
    assert mean_return(result) > -5


def train_until(algorithm, is_done):
    """For asynchronous algorithms, whose iterations hold any number of updates."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        result = algorithm.train()
        if is_done(result):
            return result
    raise AssertionError("it never happened")


@algorithms("APPO", "IMPALA", "DQN", "SAC")
def test_other_algorithms_outlive_a_bad_reward(build, name, stack):
    safe_config()
    algorithm = build(lab.config(name, stack, BadRewards(on=True, every=10**6)))
    train_until(algorithm, lab.skipped)
    after_fault = lab.weights(algorithm)
    train_until(algorithm, lambda _: not np.array_equal(after_fault, lab.weights(algorithm)))
    assert np.isfinite(lab.snapshot(algorithm)).all()


@lab.proves("supervision")
def test_run_that_cannot_learn_stops_with_its_cause(build):
    config = lab.config(fault=BadRewards(on=True, every=1), minibatch=10, epochs=1)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        lab.train(build(config), 3)
    with pytest.raises(SafeRLlibError, match=r"(?s)has stopped learning.*'rewards' holds nan"):
        lab.train(build(safe_config(config, patience=1)), 5)


@algorithms("PPO", "APPO", "IMPALA", "DQN", "SAC")
def test_persistent_fault_stops_the_run_with_its_weights_intact(build, name, stack):
    """SAC's actor never sees the reward, so this shows that its optimizers stop together."""
    safe_config(patience=2)
    algorithm = build(lab.config(name, stack, BadRewards(on=True, every=1)))
    before = lab.weights(algorithm)
    with pytest.raises(
        SafeRLlibError, match=r"(?s)'default_policy' has stopped.*gradient.*'rewards' holds nan"
    ):
        train_until(algorithm, lambda _: False)
    # Target networks go on averaging in the good weights, which can move their last digit.
    assert np.allclose(before, lab.weights(algorithm), rtol=1e-5, atol=0)


@pytest.mark.parametrize("stack", [s for s in lab.STACKS if "old" in s or RAY >= (2, 5)])
def test_sick_policy_does_not_stop_the_other(build, warnings, stack):
    safe_config()
    algorithm = build(lab.two_policies(lab.config(stack=stack, fault=BadRewards(on=True), grad_clip=0.5)))
    well, sick = lab.weights(algorithm, "well"), lab.weights(algorithm, "sick")
    assert lab.skipped(algorithm.train()) > 0
    assert np.array_equal(sick, lab.weights(algorithm, "sick"))
    assert not np.array_equal(well, lab.weights(algorithm, "well"))
    assert np.isfinite(lab.weights(algorithm, "well")).all()
    assert ["'sick'" in warning for warning in warnings()] == [True]


@each_stack
def test_strict_raises_at_the_first_fault(build, stack):
    config = safe_config(lab.config(stack=stack, fault=BadRewards(on=True)), strict=True)
    algorithm = build(config)
    before = lab.weights(algorithm)
    with pytest.raises(SafeRLlibError, match=r"(?s)strict=True.*reward"):
        algorithm.train()
    assert np.array_equal(before, lab.weights(algorithm))


@algorithms("APPO")
def test_strict_reaches_the_user_from_a_learner_thread(build, name, stack):
    algorithm = build(safe_config(lab.config(name, stack, BadRewards(on=True)), strict=True))
    with pytest.raises(SafeRLlibError, match="strict=True"):
        train_until(algorithm, lambda _: False)


def kl_coeff(algorithm):
    owner = lab.trainer(algorithm)
    if hasattr(owner, "curr_kl_coeffs_per_module"):
        return float(owner.curr_kl_coeffs_per_module["default_policy"])
    return float(owner.kl_coeff if lab.TORCH else owner.kl_coeff_val)


@pytest.mark.parametrize("stack", [s for s in lab.STACKS if "old" in s or RAY >= (2, 5)])
@pytest.mark.parametrize(("disable", "expected"), [([], 0.2), (["kl_coeff"], 0.05)])
@lab.proves("kl_coeff")
def test_kl_coeff_does_not_drift_in_a_stall(build, stack, disable, expected):
    safe_config()
    fault = BadRewards(on=True)
    algorithm = build(lab.config(stack=stack, fault=fault, kl_target=10.0, disable=disable))
    lab.train(algorithm, 2)
    assert kl_coeff(algorithm) == pytest.approx(expected)
    fault.on = False
    algorithm.train()
    assert kl_coeff(algorithm) != pytest.approx(expected)


@pytest.mark.skipif(lab.FRAMEWORK == "tf2", reason="eager policies have no towers")
def test_towers_skip_together(build):
    safe_config()
    fault = BadRewards()
    config = lab.config(fault=fault, num_gpus=2, _fake_gpus=True, grad_clip=0.5)
    algorithm = build(config)
    start = lab.weights(algorithm)
    assert lab.skipped(algorithm.train()) == 0
    before = lab.snapshot(algorithm)
    assert not np.array_equal(start, lab.weights(algorithm))
    fault.on = True
    assert lab.skipped(algorithm.train()) == 4
    assert np.array_equal(before, lab.snapshot(algorithm))


def test_gradients_computed_elsewhere_are_guarded(build):
    safe_config()
    algorithm = build(lab.config(grad_clip=0.5))
    policy = algorithm.get_policy()
    gradients, _ = policy.compute_gradients(lab.sample(algorithm))
    gradients = [np.array(gradient) for gradient in gradients]
    before = lab.weights(algorithm)

    policy.apply_gradients([gradients[0] * np.nan, *gradients[1:]])
    assert np.array_equal(before, lab.weights(algorithm))
    policy.apply_gradients(gradients)
    assert not np.array_equal(before, lab.weights(algorithm))
    assert lab.skipped(algorithm.train()) == 1


def test_a_users_own_loop_stops_too(build):
    safe_config()
    algorithm = build(lab.config())
    batch = lab.sample(algorithm)
    batch["advantages"] = batch["advantages"] * np.nan
    with pytest.raises(SafeRLlibError, match="'advantages' holds nan"):
        for _ in range(150):
            algorithm.get_policy().learn_on_batch(batch.copy())
