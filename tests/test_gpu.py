"""On a CUDA device the guard waits for the GPU at most once in an update."""

import math
import warnings

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

from safe_rllib import safe_config

import lab

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.torch_only,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    lab.since(2, 44),
]


def host_syncs(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


def batch(advantage):
    vectors = {key: np.ones((50, 2), np.float32) for key in ("obs", "actions")}
    scalars = {
        key: np.zeros(50, np.float32) for key in ("action_logp", "value_targets", "vf_preds", "rewards")
    }
    rest = {
        "action_dist_inputs": np.zeros((50, 4), np.float32),
        "advantages": np.full(50, advantage, np.float32),
    }
    return SampleBatch({**vectors, **scalars, **rest})


def policy_update():
    config, env = lab.config(num_gpus=1), lab.Chase()
    policy = config.algo_class.get_default_policy_class(config)(
        env.observation_space, env.action_space, config.to_dict()
    )

    def update(advantage):
        policy.load_batch_into_buffer(batch(advantage))
        return lambda: policy.learn_on_loaded_batch()

    return update, policy.model


def learner_update():
    learner = lab.config(stack="new", num_gpus_per_learner=1).build_learner(env=lab.Chase())

    def update(advantage):
        tensors = {key: torch.as_tensor(column).cuda() for key, column in batch(advantage).items()}
        return lambda: learner._update({"default_policy": SampleBatch(tensors)})

    return update, learner.module["default_policy"]


@pytest.mark.parametrize("make", [policy_update, learner_update])
def test_guard_adds_at_most_one_host_sync_and_skips(local_ray, make):
    update, network = make()
    assert next(network.parameters()).is_cuda
    update(1.0)()
    stock = host_syncs(update(1.0))
    safe_config()
    guarded = host_syncs(update(1.0))
    print(f"{make.__name__}: {stock} host syncs on stock RLlib, {guarded} guarded")
    assert 0 < guarded <= stock + 1

    before = lab.flat(list(network.parameters()))
    for advantage in (math.nan, 1e25):
        update(advantage)()
    assert np.array_equal(before, lab.flat(list(network.parameters())))
    update(1.0)()
    assert not np.array_equal(before, lab.flat(list(network.parameters())))
