"""Envs of any API, named in a config."""

import contextlib
import importlib

import gym
import gymnasium
import numpy as np
import pytest
from ray import tune

from safe_rllib import safe_config
from safe_rllib.core import releases
from safe_rllib.demo.toy import mean_return

import lab
import old_envs
from lab import each_sampler, since
from old_envs import LENGTH, Gym21, Gymnasium

pytestmark = pytest.mark.torch_only

FOREIGN_LIBRARY, Foreign = (gym, Gym21) if releases.uses_gymnasium() else (gymnasium, Gymnasium)
Native = Gymnasium if releases.uses_gymnasium() else Gym21


def config(stack, env, **settings):
    return lab.config(stack=stack, env=env, disable_env_checking=False, **settings)


def with_policies(config, *names):
    mapping = {"early": names[0], "late": names[-1]}
    return config.multi_agent(policies=set(names), policy_mapping_fn=lambda agent, *_, **__: mapping[agent])


def mean_length(result):
    return result["env_runners"]["episode_len_mean"]


def stored(algorithm, column):
    """What the first agent of a fresh sample has in a column, on either stack."""
    remote = releases.remote_workers(algorithm)
    sample = (
        lab.ray.get(remote[0].sample.remote()) if remote else releases.local_workers(algorithm)[0].sample()
    )
    if not isinstance(sample, list):
        return next(iter(sample.as_multi_agent().policy_batches.values()))[column]
    episode = getattr(sample[0], "agent_episodes", {"early": sample[0]})["early"]
    return np.array({"obs": episode.get_observations, "actions": episode.get_actions}[column]())


@each_sampler
@lab.proves("env_api")
def test_env_of_the_other_library_trains(build, stack):
    with pytest.raises(Exception, match=r"(?i)gym|space|reset|env"):
        build(config(stack, Foreign)).train()
    safe_config()
    assert mean_length(build(config(stack, Foreign)).train()) == LENGTH


@pytest.mark.slow
@each_sampler
def test_id_that_only_the_driver_has_registered_reaches_remote_workers(build, stack):
    FOREIGN_LIBRARY.register(f"OnlyHere{stack}-v0", entry_point=Foreign)
    safe_config()
    assert mean_length(build(config(stack, f"OnlyHere{stack}-v0", workers=1)).train()) == LENGTH


@each_sampler
@pytest.mark.parametrize("kind", [old_envs.NewStepOldReset, old_envs.OnlyLooksMigrated])
def test_half_migrated_env_from_a_creator(build, stack, kind):
    tune.register_env("half", kind)
    safe_config()
    assert mean_length(build(config(stack, "half")).train()) == LENGTH


@since(2, 3)
@each_sampler
@pytest.mark.parametrize("env", [Gymnasium, "CartPole-v1"])
def test_horizon_ends_episodes(build, stack, env, warnings):
    safe_config()
    assert mean_length(build(config(stack, env, horizon=3)).train()) == 3
    assert sum("truncated at 3" in message for message in warnings()) == 1


class Signed(Native):
    def __init__(self, env_config=None):
        super().__init__()
        self.action_space = self.library.spaces.Discrete(3, start=-1)


@each_sampler
def test_actions_arrive_in_a_range_that_does_not_start_at_zero(build, stack, warnings):
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        build(config(stack, Signed)).train()
    safe_config()
    algorithm = build(config(stack, Signed))
    algorithm.train()
    assert {int(algorithm.compute_single_action(np.zeros(1, np.float32))) for _ in range(99)} <= {-1, 0, 1}
    assert sum("shifted to the env's start" in message for message in warnings()) == 1


class Reusing(lab.Chase):
    def _jump(self):
        super()._jump()
        self.buffer = vars(self).get("buffer", np.zeros(2, np.float32))
        self.buffer[0] = self.episode_steps / 8
        return self.buffer


@lab.proves("observation_copies")
def test_reused_buffer_does_not_overwrite_stored_rows(build):
    assert stored(build(lab.config(env=Reusing)), "obs")[0, 0] != 0
    safe_config()
    assert (stored(build(lab.config(env=Reusing)), "obs")[:4, 0] * 8).tolist() == [0, 1, 2, 3]


@each_sampler
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_old_multi_agent_env_that_leaves_things_out(build, stack, workers):
    """It also has Dict observations in one buffer, and actions that start at 1."""
    safe_config()
    algorithm = build(with_policies(config(stack, old_envs.OldPair, workers=workers), "first", "second"))
    steps = stored(algorithm, "obs")[:4].max(axis=1).tolist()
    assert steps == [1, 1, 2, 3]  # The largest of the step count and a one-hot phase.
    assert mean_return(algorithm.train()) == LENGTH
    observation = {"steps": np.zeros(1, np.float32), "phase": 0}
    assert algorithm.compute_single_action(observation, policy_id="second") in (1, 2)


@each_sampler
def test_todays_multi_agent_env(build, stack):
    safe_config()
    algorithm = build(with_policies(config(stack, old_envs.TodaysPair), "first", "second"))
    assert mean_return(algorithm.train()) == LENGTH


@each_sampler
@pytest.mark.parametrize("api", ["env", "parallel_env"])
def test_pettingzoo(build, stack, api):
    pytest.importorskip("pettingzoo")
    pytest.importorskip("pygame")
    game = importlib.import_module("pettingzoo.classic.rps.rps")
    tune.register_env("rps", lambda _: getattr(game, api)(max_cycles=LENGTH))
    safe_config()
    shared = config(stack, "rps").multi_agent(policies={"all"}, policy_mapping_fn=lambda *_, **__: "all")
    result = build(shared).train()
    assert (mean_return(result), mean_length(result)) == (0, LENGTH * (2 if api == "env" else 1))


def observing(space):
    class Observing(Gymnasium):
        def __init__(self, env_config=None):
            super().__init__()
            self.observation_space = space

        def look(self):
            return space.sample()

    return Observing


BOX_2D = gymnasium.spaces.Box(0, 1, (2, 3))


@since(2, 11)
@pytest.mark.parametrize(
    "space",
    [
        pytest.param(BOX_2D, marks=lab.proves("flat_observations")),
        gymnasium.spaces.Discrete(3),
        gymnasium.spaces.Dict(a=BOX_2D, b=gymnasium.spaces.Discrete(2)),
    ],
)
def test_observations_with_no_default_encoder_train_on_the_new_stack(build, space, tmp_path):
    with pytest.raises(
        (ValueError, AttributeError), match=r"No default encoder|encoder_config|RLModuleConfig"
    ):
        build(lab.with_runners(config("new", observing(space))))
    safe_config()
    algorithm = build(lab.with_runners(config("new", observing(space))))
    assert mean_length(algorithm.train()) == LENGTH
    saved = lab.save(algorithm, tmp_path)
    restored = build(algorithm.config)
    restored.restore(saved)
    assert np.array_equal(lab.weights(restored), lab.weights(algorithm))
    if lab.has_fault("module_actions"):
        observation = space.sample()
        outputs = [
            one.compute_single_action(observation, full_fetch=True)[2] for one in (algorithm, restored)
        ]
        assert np.array_equal(*(own["action_dist_inputs"] for own in outputs))


@lab.proves("agent_steps")
@since(2, 11)
def test_agent_that_acts_and_gets_no_reward(build):
    class Unpaid(lab.TwoChasers):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return (observations, {0: rewards[0]}, *rest)

    def rewards():
        chosen = lab.two_policies(config("new", Unpaid)).environment(Unpaid)
        [runner] = releases.local_workers(build(lab.with_runners(chosen)))
        return list(runner.sample(num_episodes=1)[0].agent_episodes[1].get_rewards())

    with pytest.raises(Exception, match=r"(?i)reward"):
        rewards()
    safe_config()
    assert rewards() == [0] * 10


@since(2, 41)
@lab.proves("agent_steps")
def test_last_reward_at_a_sample_boundary_is_kept(build):
    class Duel(old_envs.TodaysPair):
        def step(self, actions):
            observations, rewards, terminated, truncated, infos = super().step(actions)
            if self.steps >= 3:
                del observations["late"], rewards["late"]
            if self.steps == 3:
                rewards["late"], terminated["late"] = -1.0, True
            return observations, rewards, terminated, truncated, infos

    def penalties():
        settings = {"train_batch_size": 2, "rollout_fragment_length": 2, "minibatch": 2}
        [runner] = releases.local_workers(build(with_policies(config("new", Duel, **settings), "a", "b")))
        episodes = [episode.agent_episodes.get("late") for _ in range(10) for episode in runner.sample()]
        return sum(sum(episode.get_rewards()) for episode in episodes if episode is not None)

    with contextlib.suppress(KeyError):
        assert penalties() > -4
    safe_config()
    assert penalties() == -4


@pytest.mark.slow
@each_sampler
@pytest.mark.parametrize(
    ("package", "name"), [("gym_anytrading", "stocks-v0"), ("gym_minigrid", "MiniGrid-Empty-5x5-v0")]
)
def test_published_old_envs_train_as_they_are(build, stack, package, name):
    pytest.importorskip(package)
    safe_config()
    model = {"conv_filters": [[8, [7, 7], 1]]} if (stack, package) == ("old", "gym_minigrid") else {}
    algorithm = build(config(stack, name, model=model))
    before = lab.weights(algorithm)
    assert algorithm.train()["timesteps_total"] >= 100
    assert np.isfinite(lab.weights(algorithm)).all()
    assert (lab.weights(algorithm) != before).any()
