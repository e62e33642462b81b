"""One call on the driver reaches every process. Each test looks inside a real one."""

import math
import os
import time

import numpy as np
import pytest
import ray
from ray import air, tune
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.core import releases
from safe_rllib.core.ledger import options_of
from safe_rllib.demo.toy import RAY, configure

import lab
from lab import BadRewards

pytestmark = pytest.mark.slow
torch_only = pytest.mark.torch_only


def merge_late_key():
    """Stock RLlib drops the key."""
    builder = LearnerInfoBuilder()
    builder.add_learn_on_batch_results({})
    builder.add_learn_on_batch_results({"late": 1.0})
    return builder.finalize()["default_policy"]


def look_inside(worker):
    """The process, its options, and what its merge gives."""
    return os.getpid(), options_of(worker).patience, merge_late_key()


def look_inside_workers(algorithm):
    return ray.get(
        [actor.apply.remote(look_inside) for actor in releases.remote_workers(algorithm)], timeout=200
    )


@lab.proves("delivery")
@torch_only
def test_trains_with_a_remote_worker_which_a_patch_alone_would_not_reach(build):
    safe_config(patience=7)
    assert ray.get(ray.remote(max_calls=1)(merge_late_key).remote()) == {}
    algorithm = build(lab.config(stack=lab.SAMPLERS[-1], workers=1))
    before = lab.weights(algorithm)
    assert lab.skipped(algorithm.train()) == 0
    assert not np.array_equal(before, lab.weights(algorithm))
    assert [found[1:] for found in look_inside_workers(algorithm)] == [(7, {"late": 1.0})]


@torch_only
@pytest.mark.parametrize("stack", lab.SAMPLERS)
def test_sampling_evaluation_and_restarted_workers(build, stack):
    config = lab.config(
        stack=stack, workers=1, evaluation_workers=1, evaluation_interval=100, restart_workers=True
    )
    config.evaluation_config = {"extra_python_environs_for_worker": {"MINE": "1"}}
    config.__dict__.update({"delay_between_env_runner_restarts_s": 0} if RAY >= (2, 24) else {})
    algorithm = build(safe_config(config, patience=7))
    first = look_inside_workers(algorithm)
    assert [found[1:] for found in first] == [(7, {"late": 1.0})] * 2

    for actor in releases.remote_workers(algorithm):
        ray.kill(actor, no_restart=False)
    if RAY < (2, 2):  # Here the algorithm makes new workers; later, Ray restarts them.
        algorithm.train()
        algorithm.evaluation_workers.recreate_failed_workers(algorithm.workers.local_worker())
    deadline, second = time.monotonic() + 200, first
    while {pid for pid, *_ in first} & {pid for pid, *_ in second} and time.monotonic() < deadline:
        try:
            second = look_inside_workers(algorithm)
        except ray.exceptions.RayActorError:
            time.sleep(1)
    assert not {pid for pid, *_ in first} & {pid for pid, *_ in second}
    assert [found[1:] for found in second] == [(7, {"late": 1.0})] * 2


def spoil_after_averaging(config):
    """Give one Learner a NaN that the other cannot see: the case in which they could disagree."""
    base = config.get_default_learner_class()

    class OneBadLearner(base):
        spoils = False

        def postprocess_gradients(self, gradients):
            gradients = super().postprocess_gradients(gradients)
            return {
                ref: gradient * math.nan if self.spoils else gradient for ref, gradient in gradients.items()
            }

    return configure(config, new_stack=True, learner_class=OneBadLearner)


def learner_weights(learner):
    module = learner.module["default_policy"]
    return lab.flat(list(module.parameters()) if lab.TORCH else module.variables)


@pytest.mark.parametrize("stack", [stack for stack in lab.NEW_STACKS if "traced" not in stack])
def test_remote_learners_decide_alike(build, stack):
    safe_config(patience=2)
    config = lab.config(stack=stack, learners=2, minibatch=10, epochs=1, _train_batch_size_per_learner=50)
    algorithm = build(spoil_after_averaging(config))
    learners = releases.remote_learners(algorithm)

    def weights():
        return ray.get([learner.apply.remote(learner_weights) for learner in learners], timeout=60)

    assert lab.skipped(algorithm.train()) == 0
    before = weights()
    ray.get(learners[1].apply.remote(lambda learner: setattr(learner, "spoils", True)))
    assert lab.skipped(algorithm.train()) in (5, 6, 10)  # Releases differ in what a minibatch size means.
    with pytest.raises(SafeRLlibError, match="stopped learning"):
        lab.train(algorithm, 4)
    assert np.array_equal(weights(), [before[0]] * 2)


@pytest.mark.skipif(RAY >= (2, 8), reason="later releases have no DDPPO")
@torch_only
def test_ddppo_workers_decide_alike(build):
    def first_worker_only(env, observation, reward):
        return observation, math.nan if env.env_config.worker_index == 1 else reward

    safe_config()
    settings = {
        "workers": 2,
        "num_gpus_per_worker": 0,
        "train_batch_size": -1 if RAY < (2, 2) else 100,
        "minibatch": 50,
        "epochs": 1,
    }
    algorithm = build(lab.unguarded_env(lab.config("DDPPO", fault=first_worker_only, **settings)))
    assert lab.skipped(lab.train(algorithm, 2)) > 0
    one, other = algorithm.workers.foreach_worker(lambda worker: lab.flat(worker.get_weights()))[1:]
    assert np.isfinite(one).all() and np.array_equal(one, other)


def tuner(trainable, folder, **keywords):
    place = {"storage_path" if RAY >= (2, 5) else "local_dir": str(folder)}
    run_config = (tune if RAY >= (2, 43) else air).RunConfig(
        name="run", stop={"training_iteration": 2}, verbose=0, **place
    )
    return tune.Tuner(trainable, run_config=run_config, **keywords)


@torch_only
def test_tune_trial_with_a_function_that_builds_its_own_algorithm(local_ray, tmp_path):
    def trainable(_):
        return lab.algorithm_class("PPO")(lab.config(fault=BadRewards(on=True))).train()["safe_rllib"]

    safe_config()
    [result] = tuner(trainable, tmp_path).fit()
    assert result.metrics["skipped_updates"] > 0


def test_tune_trial_gets_the_options_and_its_error_reaches_the_driver(local_ray, tmp_path):
    safe_config(strict=True)
    config = lab.config(stack=lab.STACKS[-1], fault=BadRewards(on=True))
    [result] = tuner(config.algo_class, tmp_path, param_space=config.to_dict()).fit()
    assert "since strict=True" in str(result.error)


@torch_only
def test_tuner_restored_in_a_fresh_process(local_ray, tmp_path):
    gate = tmp_path / "open"

    def fault(env, observation, reward):
        assert env.total_steps < 20 or gate.exists()
        return observation, math.nan

    safe_config()
    config = lab.unguarded_env(lab.config(stack=lab.STACKS[-1], fault=fault))
    assert tuner(config.algo_class, tmp_path, param_space=config.to_dict()).fit().errors
    gate.touch()
    assert lab.run_job("resume_tuner", tmp_path / "run")["skipped_updates"] >= 8
