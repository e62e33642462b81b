"""Settings that only one API stack carries out."""

import numpy as np
import pytest
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from safe_rllib import SafeRLlibError, safe_config

import lab
from lab import RAY, Chase, DiscreteChase, since

pytestmark = pytest.mark.torch_only

NEW_STACK = {"enable_rl_module_and_learner": True, "enable_env_runner_and_connector_v2": True}


def ppo():
    config = PPOConfig().environment(Chase).framework("torch").env_runners(num_env_runners=0)
    return config.training(train_batch_size=100, minibatch_size=50, num_epochs=1).env_runners(
        rollout_fragment_length=100
    )


def is_new(algorithm):
    return bool(algorithm.config.get("enable_env_runner_and_connector_v2", False))


def widths(algorithm):
    return {parameter.shape[0] for parameter in lab.network(algorithm).parameters()}


class Counting(DefaultCallbacks):
    def on_episode_end(self, *, episode, **_):
        episode.custom_metrics["ends"] = 1


@lab.proves("api_stack")
def test_setting_for_the_stack_that_is_not_the_default_is_not_ignored(build):
    def takes_effect(*disable):
        safe_config(disable=disable)
        narrow = {"fcnet_hiddens": [7]}
        configs = ppo().training(model=narrow), ppo().rl_module(model_config=narrow)
        return [7 in widths(build(config)) for config in configs]

    with pytest.raises(Exception, match=r"False|model_config"):
        assert takes_effect("api_stack") == [True, True]
    assert takes_effect() == [True, True]


def test_model_takes_effect_on_the_old_stack(build):
    safe_config()
    algorithm = build(ppo().training(model={"fcnet_hiddens": [7]}))
    assert (is_new(algorithm), 7 in widths(algorithm)) == (False, True)


def test_model_config_takes_effect_on_whichever_stack_is_the_default(build):
    safe_config()
    algorithm = build(
        ppo().rl_module(model_config={"fcnet_hiddens": [7]}).training(lr=[[0, 0.01], [9999, 0.01]])
    )
    assert (is_new(algorithm), 7 in widths(algorithm)) == (RAY >= (2, 39), True)
    learner = algorithm.train()["learners"]["default_policy"]
    assert learner["default_optimizer_learning_rate"] == pytest.approx(0.01)


def test_old_callbacks_and_a_filter_get_the_old_stack(build):
    safe_config()
    assert build(ppo().callbacks(Counting)).train()["custom_metrics"]["ends_mean"] == 1
    assert not is_new(build(ppo().rollouts(observation_filter="MeanStdFilter")))


@since(2, 40)
def test_chosen_new_stack_is_kept_and_gets_what_can_be_translated(build):
    safe_config()
    config = (
        ppo()
        .api_stack(**NEW_STACK)
        .training(model={"fcnet_hiddens": [7]}, lr_schedule=[[0, 0.01], [9999, 0.01]])
    )
    algorithm = build(config.to_dict(), config.algo_class)  # As Tune passes it.
    assert (is_new(algorithm), 7 in widths(algorithm)) == (True, True)
    assert algorithm.train()["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"] == pytest.approx(
        0.01
    )
    with pytest.raises(SafeRLlibError, match=r"(?s)new API stack.*observation_filter.*MeanStdFilter"):
        build(ppo().api_stack(**NEW_STACK).env_runners(observation_filter="MeanStdFilter"))


@since(2, 40)
def test_stock_checkpoint_whose_model_was_ignored_still_loads(build, tmp_path):
    algorithm = build(
        PPOConfig().environment(Chase).env_runners(num_env_runners=0).training(model={"fcnet_hiddens": [7]})
    )
    saved = lab.save(algorithm, tmp_path)
    safe_config()
    assert np.array_equal(lab.weights(lab.load(saved)), lab.weights(algorithm))


def test_connector_is_never_dropped(build):
    safe_config()
    with pytest.raises(SafeRLlibError, match="env_to_module_connector"):
        config = ppo().env_runners(env_to_module_connector=lambda *_: [])
        build(config.api_stack(**dict.fromkeys(NEW_STACK, False)))


@pytest.mark.skipif(RAY >= (2, 21), reason="has the new stack")
def test_new_stack_cannot_be_chosen_where_there_is_none():
    safe_config()
    with pytest.raises(SafeRLlibError, match="does not have the API stack"):
        PPOConfig().api_stack(**NEW_STACK)


@pytest.mark.parametrize(("config_class", "env"), [(DQNConfig, DiscreteChase), (SACConfig, Chase)])
def test_off_policy_script_of_2022_learns_on_the_old_stack(build, config_class, env):
    safe_config()
    config = config_class().environment(env).framework("torch").rollouts(num_rollout_workers=0)
    config.training(
        model={"fcnet_hiddens": [7]}, replay_buffer_config={"capacity": 999, "learning_starts": 10}
    )
    config.training(train_batch_size=8).reporting(
        min_sample_timesteps_per_iteration=20, min_time_s_per_iteration=0
    )
    algorithm = build(config.rollouts(observation_filter="MeanStdFilter"))
    before = lab.weights(algorithm)
    algorithm.train()
    assert (is_new(algorithm), algorithm.local_replay_buffer.capacity) == (False, 999)
    assert (lab.weights(algorithm) != before).any()


def test_todays_dqn_settings_mean_the_same_on_the_old_stack(build):
    safe_config()
    config = (
        DQNConfig().environment(DiscreteChase).framework("torch").api_stack(**dict.fromkeys(NEW_STACK, False))
    )
    config.training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=10)
    config.training(
        epsilon=[(0, 0.5), (99, 0.25)],
        replay_buffer_config={"type": "PrioritizedEpisodeReplayBuffer", "alpha": 0.3},
    )
    algorithm = build(config)
    assert algorithm.config["train_batch_size"] == 8
    assert algorithm.config["replay_buffer_config"]["prioritized_replay_alpha"] == 0.3
    assert algorithm.get_policy().exploration.epsilon_schedule(99) == 0.25


@since(2, 40)
def test_sac_does_not_ignore_its_batch_size(build):
    config = SACConfig().environment(Chase).training(train_batch_size=8)
    assert build(config).config.total_train_batch_size == 256
    assert build(safe_config(config)).config.total_train_batch_size == 8


@pytest.mark.parametrize("mapping", [lambda agent: "well", lambda agent, episode, worker: "well"])
def test_policy_mapping_of_any_signature(build, mapping):
    safe_config()
    config = lab.two_policies(lab.config(stack=lab.SAMPLERS[-1])).multi_agent(policy_mapping_fn=mapping)
    assert list(build(config).train()["policy_reward_mean"]) == ["well"]
