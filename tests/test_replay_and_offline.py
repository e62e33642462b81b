import math

import numpy as np
import pytest
from ray.rllib.offline import JsonWriter
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import replay_buffers

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.demo.toy import RAY

import lab


def row_buffer():
    buffer = replay_buffers.PrioritizedReplayBuffer(capacity=4, alpha=1.0)
    for row in range(3):
        buffer.add(SampleBatch({"obs": [row]}))
    return (lambda errors: buffer.update_priorities([0, 1, 2], errors)), buffer._it_sum


def episode_buffer():
    buffer = replay_buffers.PrioritizedEpisodeReplayBuffer(capacity=4, alpha=1.0)

    def update(errors):
        buffer._last_sampled_indices = [0, 1, 2]
        buffer.update_priorities(errors)

    return update, buffer._sum_segment


def multi_agent_episode_buffer():
    buffer = replay_buffers.MultiAgentPrioritizedEpisodeReplayBuffer(capacity=4, alpha=1.0)

    def update(errors):
        buffer._module_to_last_sampled_indices["m"] += [0, 1, 2]
        buffer.update_priorities(errors, "m")

    return update, buffer._module_to_sum_segment["m"]


@pytest.mark.torch_only
@pytest.mark.parametrize(
    "make", [row_buffer, *([episode_buffer, multi_agent_episode_buffer] * (RAY >= (2, 31)))]
)
@lab.proves("replay_priorities")
def test_bad_td_errors_stay_out_of_the_priorities(make):
    update, priorities = make()
    update(np.array([1.0, math.inf, 3.0]))
    assert not math.isfinite(priorities.sum())

    safe_config()
    update, priorities = make()
    for errors in ([2.0, math.nan, 3.0], [math.nan, math.inf, 1e30]):
        update(np.array(errors))
        assert [priorities[row] for row in range(3)] == [2.0, 2.0, 3.0]
    update(np.array([4.0, 5.0, 6.0]))
    assert priorities.sum() == 15


def offline_config(folder, name, bad_episodes):
    """Ten episodes of random play, some with a NaN action."""
    random, writer = np.random.default_rng(0), JsonWriter(str(folder))
    for episode in range(10):
        columns = {
            key: random.uniform(-1, 1, (10, 2)).astype(np.float32) for key in ("obs", "new_obs", "actions")
        }
        columns["actions"][3] *= math.nan if episode < bad_episodes else 1
        ends = {key: np.arange(10) == 9 for key in (["terminateds"] if RAY >= (2, 3) else ["dones"])}
        extras = {"truncateds": np.zeros(10, bool), "eps_id": np.full(10, episode), "rewards": np.ones(10)}
        writer.write(SampleBatch({**columns, **ends, **extras, "agent_index": np.zeros(10, int)}))
    return lab.config(name, input_=str(folder), train_batch_size=10, min_sample_timesteps_per_iteration=200)


def test_offline_algorithm_outlives_bad_rows(build, tmp_path):
    safe_config()
    algorithm = build(offline_config(tmp_path, "MARWIL", bad_episodes=1))
    before = lab.weights(algorithm)
    assert lab.skipped(lab.train(algorithm, 6)) > 0
    assert np.isfinite(lab.snapshot(algorithm)).all()
    assert not np.array_equal(before, lab.weights(algorithm))


def test_offline_data_that_is_all_bad_is_named(build, tmp_path):
    safe_config(patience=2)
    algorithm = build(offline_config(tmp_path, "BC", bad_episodes=10))
    with pytest.raises(SafeRLlibError, match="'actions' holds nan"):
        lab.train(algorithm, 40)
