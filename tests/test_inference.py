"""`compute_single_action`, on algorithms and on restored policies."""

import numpy as np
import pytest
import tree
from ray.rllib.policy.policy import Policy

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.core import releases

import lab
from lab import RAY, Chase, gym, since

pytestmark = pytest.mark.torch_only


class FarOff(Chase):
    """Observations that need a filter, and actions that need unsquashing."""

    def __init__(self, env_config=None):
        super().__init__(env_config)
        self.action_space = gym.spaces.Box(10.0, 20.0, (2,), np.float32)

    def _jump(self):
        return super()._jump() * 30 + 100


class Nested(FarOff):
    def __init__(self, env_config=None):
        super().__init__(env_config)
        self.observation_space = gym.spaces.Dict(
            {"at": self.observation_space, "odd": gym.spaces.Discrete(2)}
        )

    def _jump(self):
        return {"at": super()._jump(), "odd": self.total_steps % 2}


@lab.proves("policy_actions")
def test_policy_unsquashes_clips_and_takes_a_raw_dict(build):
    algorithm, observation = build(lab.config(env=Nested)), Nested()._jump()
    policy = algorithm.get_policy()
    with pytest.raises((AttributeError, TypeError, ValueError, AssertionError)):
        policy.compute_single_action(observation)
    assert policy.compute_single_action(np.zeros(4, np.float32), unsquash_action=True)[0].max() < 10
    safe_config()
    action = policy.compute_single_action(observation, explore=False, unsquash_action=True)[0]
    assert np.array_equal(action, algorithm.compute_single_action(observation, explore=False))
    assert action.min() > 10
    assert policy.compute_single_action(observation, explore=False, clip_actions=True)[0].tolist() == [10, 10]


@since(2, 3)
@pytest.mark.parametrize("env", [FarOff, Nested])
def test_restored_policy_and_algorithm_act_on_the_filtered_observation(build, env, tmp_path):
    safe_config()
    algorithm, observation = build(lab.config(env=env, observation_filter="MeanStdFilter")), env()._jump()
    algorithm.train()
    policy = algorithm.get_policy()
    flat = observation if env is FarOff else np.array([*observation["at"], 1, 0], np.float32)
    filtered = releases.local_workers(algorithm)[0].filters["default_policy"](flat, update=False)
    expected = policy.compute_single_action(filtered, explore=False, unsquash_action=True)[0]
    restored = Policy.from_checkpoint(lab.save(algorithm, tmp_path))["default_policy"]
    assert np.allclose(algorithm.compute_single_action(observation, explore=False), expected)
    assert np.allclose(
        restored.compute_single_action(observation, explore=False, unsquash_action=True)[0], expected
    )


@since(2, 40)
def test_restored_policy_keeps_the_start_of_its_actions(build, tmp_path):
    class Offset(Chase):
        def __init__(self, env_config=None):
            super().__init__(env_config)
            self.action_space = gym.spaces.MultiDiscrete([2, 2], start=[5, -5])

    safe_config()
    restored = Policy.from_checkpoint(lab.save(build(lab.config(env=Offset)), tmp_path))["default_policy"]
    action = restored.compute_single_action(np.zeros(2, np.float32), unsquash_action=True)[0]
    assert Offset().action_space.contains(action)


@lab.proves("module_actions")
@since(2, 38)
def test_new_stack_computes_a_single_action(build):
    algorithm = build(lab.with_runners(lab.config(stack="new", env=FarOff)))
    with pytest.raises(AttributeError, match="get_policy"):
        algorithm.compute_single_action(np.zeros(2, np.float32))
    safe_config()
    assert algorithm.compute_single_action(np.zeros(2, np.float32), explore=False) == pytest.approx(15, abs=3)


@since(2, 40)
@pytest.mark.parametrize("model", [{}, {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5}])
def test_new_stack_acts_as_it_samples(build, model):
    from ray.rllib.connectors.env_to_module import MeanStdFilter

    def connectors(*_, **__):
        return MeanStdFilter()

    algorithm = build(lab.config(stack="new", env=FarOff, model=model, _env_to_module_connector=connectors))
    safe_config()
    algorithm.train()
    [runner] = releases.local_workers(algorithm)
    before = repr(runner._env_to_module.get_state())
    algorithm.compute_single_action(np.zeros(2, np.float32))
    assert repr(runner._env_to_module.get_state()) == before

    runner._env_to_module.connectors[0]._update_stats = False
    env, state = FarOff(), algorithm.get_module().get_initial_state()
    runner.env.unwrapped.envs[0].unwrapped.random = np.random.default_rng(0)
    [episode] = runner.sample(num_episodes=1, explore=False)
    for sampled in episode.get_actions():
        action, state, _ = algorithm.compute_single_action(env._jump(), state, explore=False, full_fetch=True)
        assert np.allclose(action, 15 + 5 * np.clip(sampled, -1, 1), atol=1e-4)
        state = tree.flatten(state)  # As a script for the old stack passes it.
    with pytest.raises(SafeRLlibError, match="no module 'other'"):
        algorithm.compute_single_action(np.zeros(2, np.float32), policy_id="other")


@since(2, 40)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_new_stack_acts_with_remote_runners(build, name):
    safe_config()
    settings = {"create_local_env_runner": False} if RAY >= (2, 47) and name == "PPO" else {}
    algorithm = build(lab.config(name, "new", env=lab.DiscreteChase, workers=1, **settings))
    assert algorithm.compute_single_action(np.zeros(2, np.float32)) in (0, 1)
