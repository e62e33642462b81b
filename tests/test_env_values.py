"""NaN and infinity from the env, and NaN from the model."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.callbacks import DefaultCallbacks

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.demo.toy import USES_GYMNASIUM, Chase, gym, mean_return
from safe_rllib.envs import values

import lab
from lab import each_sampler

torch_only = pytest.mark.torch_only


def at_step(step, observation_factor=1.0, reward=1.0):
    """Every reward is 1, but for this step of the env's life."""

    def fault(env, observation, _):
        return (observation * observation_factor, reward) if env.total_steps == step else (observation, 1.0)

    return fault


def bad_steps(result):
    return result["safe_rllib"]["bad_env_steps"]


def shortest_return(result):
    metrics = result.get("env_runners", result)
    return metrics.get("episode_return_min", metrics.get("episode_reward_min"))


LEAVES = st.floats() | st.integers() | st.text(max_size=1) | st.none()
ARRAYS = st.tuples(st.lists(st.floats(width=16), max_size=4), st.sampled_from(["f2", "f4", "f8"]))
NESTS = st.recursive(
    LEAVES | ARRAYS.map(lambda pair: np.array(*pair)) | st.just(np.full(3, 1e30, "f4")),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.dictionaries(st.sampled_from("abc"), inner),
)


@torch_only
@pytest.mark.filterwarnings("error")
@given(NESTS)
def test_finds_exactly_the_leaves_that_are_not_finite(nest):
    leaves = lab.tree.flatten_with_path(nest)
    floats = [(path, leaf) for path, leaf in leaves if isinstance(leaf, (float, np.ndarray))]
    expected = {path for path, leaf in floats if not np.isfinite(leaf).all()}
    assert {path for path, _ in values.non_finite_fields(nest)} == expected
    assert not values.non_finite_fields(values.zeroed(nest))


@torch_only
@pytest.mark.parametrize(
    ("observations", "is_fault"),
    [
        ([{"action_mask": [1, 1]}, {"action_mask": [1, -math.inf]}], False),
        ([{"allowed": [0, 0]}, {"allowed": [0, -math.inf]}], False),
        ([{"lidar": [1, math.inf]}, {"lidar": [math.inf, 2]}], False),
        ([{"lidar": [1, 2]}, {"lidar": [math.inf, 2]}], True),
        ([{"speed": [1]}, {"speed": [-math.inf]}], True),
        ([{"action_mask": [0, math.nan]}], True),
    ],
)
def test_which_infinities_are_meant(observations, is_fault):
    judge = values.Observations()
    arrays = [{key: np.array(row, float) for key, row in seen.items()} for seen in observations]
    assert any(judge.first_fault(seen, step == 0) for step, seen in enumerate(arrays)) is is_fault


@lab.proves("env_values")
@torch_only
@each_sampler
def test_nan_reward_never_reaches_a_batch(build, stack):
    def rewards():
        [worker] = lab.releases.local_workers(
            build(lab.config(stack=stack, fault=at_step(14, reward=math.nan)))
        )
        sample = worker.sample()
        if stack == "new":
            return lab.flat([episode.get_rewards() for episode in sample])
        return sample.as_multi_agent().policy_batches["default_policy"]["rewards"]

    assert np.isnan(rewards()).sum() == 1
    safe_config()
    assert sorted(rewards())[:2] == [0, 1]


@torch_only
@each_sampler
@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize(
    ("fault", "what"),
    [({"reward": -math.inf}, "reward is -inf"), ({"observation_factor": math.nan}, "[0] is nan")],
)
def test_bad_step_truncates_its_episode(build, warnings, stack, envs, fault, what):
    safe_config()
    config = lab.config(
        stack=stack, fault=at_step(14, **fault), envs=envs, rollout_fragment_length=100 // envs
    )
    if stack == "old":
        config.observation_filter = "MeanStdFilter"
    algorithm = build(config)
    result = algorithm.train()
    assert (bad_steps(result), lab.skipped(result), shortest_return(result)) == (envs, 0, 3)
    assert bad_steps(algorithm.train()) == envs
    assert np.isfinite(lab.snapshot(algorithm)).all()
    [warning] = warnings()
    assert f"{what} in worker 0, env 0, agent 'agent0', at step 4" in warning


@torch_only
@pytest.mark.skipif(not USES_GYMNASIUM, reason="these releases know no truncation")
def test_batch_holds_the_last_good_observation_even_if_the_env_overwrites_it(build):
    buffer, seen = np.zeros(2, np.float32), []

    def fault(env, observation, reward):
        buffer[:] = math.nan if env.total_steps == 14 else observation
        seen.append(buffer.copy())
        return buffer, reward

    safe_config()
    batch = lab.sample(build(lab.config(fault=fault)))
    assert (batch["truncateds"][13], batch["terminateds"][13], batch["rewards"][13]) == (True, False, 0)
    assert np.array_equal(batch["new_obs"][13], seen[12])
    assert batch["t"][14] == 0


@torch_only
def test_vector_env_that_resets_by_keyword(build):
    algorithm = build(safe_config(lab.config()))
    vector_env = lab.releases.local_workers(algorithm)[0].sampler.base_env.vector_env
    reset_all = vector_env.vector_reset
    vector_env.vector_reset = lambda: (vector_env.reset_at(index=0), reset_all())[1]
    assert bad_steps(algorithm.train()) == 0


@pytest.mark.skipif(lab.FRAMEWORK != "tf", reason="that is the framework of a worker with no config")
@pytest.mark.skipif(lab.RAY >= (2, 2), reason="later workers always have a whole config")
def test_worker_that_stands_alone_with_no_config(local_ray):
    from ray.rllib.evaluation import RolloutWorker
    from ray.rllib.examples.policy.random_policy import RandomPolicy

    safe_config()
    env = Chase({"fault": at_step(14, reward=math.nan)})
    worker = RolloutWorker(env_creator=lambda _: env, policy_spec=RandomPolicy, rollout_fragment_length=20)
    assert sorted(worker.sample()["rewards"])[:2] == [0, 1]


class BadStart(Chase):
    def reset(self, **keywords):
        start = super().reset(**keywords)
        (start[0] if USES_GYMNASIUM else start)[:] *= math.nan if self.total_steps in (0, 21) else 1
        return start


@torch_only
@each_sampler
def test_bad_first_observation(build, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack, env=BadStart))
    result = algorithm.train()
    assert (bad_steps(result), lab.skipped(result)) == (2, 0)


@torch_only
@each_sampler
def test_multi_agent_env(build, warnings, stack):
    safe_config()
    result = lab.train(build(lab.two_policies(lab.config(stack=stack, fault=at_step(14, math.nan)))), 2)
    assert (bad_steps(result), lab.skipped(result)) == (1, 0)
    assert "agent 1, at step 4" in warnings()[0]


@torch_only
@pytest.mark.skipif(not (2, 10) <= lab.RAY < (2, 40), reason="the other tests cover later EnvRunners")
@pytest.mark.parametrize("is_multi_agent", [False, True])
@lab.proves("env_values")
def test_early_env_runners(build, warnings, is_multi_agent):
    config = lab.config(stack="new", fault=at_step(14, reward=math.nan))
    lab.with_runners(lab.two_policies(config) if is_multi_agent else config)
    [runner] = lab.releases.local_workers(build(config))
    assert any(math.isnan(episode.get_return()) for episode in runner.sample(num_timesteps=100))
    result = build(safe_config(config)).train()
    assert (bad_steps(result), lab.skipped(result)) == (1, 0)
    assert math.isfinite(mean_return(result))
    assert "reward is nan in worker 0" in warnings()[-1]


class TwoSensors(Chase):
    """As first reported: a Dict observation of 240 and 960 float64 values, with a NaN in it."""

    def __init__(self, env_config):
        super().__init__(env_config)
        sizes = {"near": 240, "far": 960}
        boxes = {name: gym.spaces.Box(-np.inf, np.inf, (size,), np.float64) for name, size in sizes.items()}
        self.observation_space = gym.spaces.Dict(boxes)

    def _jump(self):
        super()._jump()
        far = np.zeros(960)
        far[17] = math.nan if self.total_steps == 33 and self.episode_steps else 0
        return {"far": far, "near": np.resize(self.target, 240).astype(np.float64)}


@torch_only
@each_sampler
def test_nan_in_a_dict_observation(build, warnings, stack):
    config = lab.config(stack=stack, env=TwoSensors)
    if stack == "new":
        from ray.rllib.connectors.env_to_module import FlattenObservations

        config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    stock = build(config)
    with pytest.raises((ValueError, RuntimeError, AssertionError)):
        assert math.isfinite(mean_return(stock.train()))
    assert bad_steps(build(safe_config(config)).train()) == 1
    assert "observation['far'][17] is nan" in warnings()[0]


@torch_only
@each_sampler
@pytest.mark.parametrize(("every", "stops"), [(200, False), (20, True), (1, True)])
def test_more_than_one_percent_stops_the_run(build, stack, every, stops):
    def fault(env, observation, reward):
        return observation, math.nan if env.total_steps % every == 0 else reward

    safe_config()
    algorithm = build(lab.config(stack=stack, fault=fault, restart_failed_sub_environments=True))
    if stops:
        with pytest.raises(SafeRLlibError, match=r"More than 1% of env steps.*reward is nan"):
            lab.train(algorithm, 8)
    else:
        assert bad_steps(lab.train(algorithm, 8)) == 4


@torch_only
@pytest.mark.slow
@each_sampler
def test_remote_worker_reports_to_the_driver(build, warnings, stack):
    def fault(env, observation, reward):
        return observation, math.nan if env.total_steps == 14 or env.total_steps > 150 else reward

    safe_config()
    algorithm = build(lab.config(stack=stack, fault=fault, workers=1))
    assert bad_steps(algorithm.train()) == 1
    assert "in worker 1" in warnings()[0]
    with pytest.raises(SafeRLlibError, match="More than 1% of env steps"):
        algorithm.train()


@torch_only
@each_sampler
def test_strict_raises_at_the_first_bad_step(build, stack):
    algorithm = build(safe_config(lab.config(stack=stack, fault=at_step(14, math.nan)), strict=True))
    with pytest.raises(SafeRLlibError, match=r"strict=True: observation\[0\] is nan"):
        algorithm.train()


@each_sampler
def test_nan_action_is_blamed_on_the_model(build, stack):
    class Ruin(DefaultCallbacks):
        def on_algorithm_init(self, *, algorithm, **_):
            [worker] = lab.releases.local_workers(algorithm)
            owner, kind = (worker.module, "state") if stack == "new" else (worker, "weights")
            weights = getattr(owner, f"get_{kind}")()
            getattr(owner, f"set_{kind}")(lab.tree.map_structure(lambda weight: weight * math.nan, weights))

    safe_config()
    algorithm = build(lab.config(stack=stack, callbacks_class=Ruin))
    with pytest.raises(SafeRLlibError, match="diverged"):
        algorithm.train()
