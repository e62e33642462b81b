import math
from types import SimpleNamespace

import numpy as np
import pytest
from ray import tune
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.policy.policy import PolicySpec
from ray.tune.schedulers import PopulationBasedTraining

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.demo.toy import USES_GYMNASIUM, Chase, mean_return
from safe_rllib.shims.sampling import _endless

import lab
from lab import each_sampler

pytestmark = pytest.mark.torch_only


def long_episodes(length):
    return {"length": length, "fault": lambda env, observation, _: (observation, 1.0)}


def so_far(result):
    return result["safe_rllib"]["open_episode_return_mean"]


@lab.proves("episode_metrics")
@each_sampler
def test_mean_return_is_nan_until_an_episode_ends_and_then_stays(build, warnings, stack):
    assert math.isnan(mean_return(build(lab.config(stack=stack, env_config=long_episodes(250))).train()))
    assert not warnings()
    safe_config()
    algorithm = build(lab.config(stack=stack, env_config=long_episodes(250)))
    results = [algorithm.train() for _ in range(4)]
    np.testing.assert_array_equal([mean_return(result) for result in results], [math.nan, math.nan, 250, 250])
    # The old stack's sampler may step the env once more before it hands over a batch.
    assert [so_far(result) for result in results] == pytest.approx([100.5, 200.5, 50.5, 150.5], abs=0.5)
    [warning] = warnings()
    assert f"The longest has {so_far(results[0]):.0f} steps" in warning


def test_eight_recurrent_agents_with_long_episodes(build, warnings):
    """As first reported: an LSTM, 1,000-step episodes and a batch of 400."""
    model = {"use_lstm": True, "lstm_cell_size": 4}
    sizes = {"train_batch_size": 400, "rollout_fragment_length": 400, "minibatch": 400, "epochs": 1}
    env = {"env": make_multi_agent(Chase), "env_config": {"num_agents": 8, **long_episodes(1000)}}
    config = lab.config(model=model, **sizes, **env)
    config.multi_agent(policies={"shared": PolicySpec()}, policy_mapping_fn=lambda *_, **__: "shared")
    stock = build(config).train()
    assert math.isnan(mean_return(stock)) and not warnings()
    guarded = build(safe_config(config)).train()
    assert math.isnan(mean_return(guarded)) and so_far(guarded) == 8 * 400
    assert "No episode has ended yet" in warnings()[0]


@pytest.mark.slow
@lab.since(2, 40)
def test_tunes_metric_works_from_the_first_iteration(local_ray, tmp_path):
    config = lab.config(stack="new", env_config=long_episodes(250))

    def run():
        keywords = {"metric": "env_runners/episode_return_mean", "mode": "max", "storage_path": str(tmp_path)}
        return tune.run(
            config.algo_class, config=config, stop={"training_iteration": 4}, verbose=0, **keywords
        )

    with pytest.raises(Exception, match="did not include the specified metric"):
        run()
    safe_config()
    assert mean_return(run().best_result) == 250


@lab.proves("pbt_ranking")
def test_pbt_never_ranks_a_nan_trial_first():
    class Trial(str):
        def is_finished(self):
            return False

    scheduler = PopulationBasedTraining(metric="score", mode="max", hyperparam_mutations={"lr": [1, 2]})
    scores = {"worst": 1.0, "best": 2.0, "no episode yet": math.nan}
    scheduler._trial_state = {
        Trial(name): SimpleNamespace(last_score=score) for name, score in scores.items()
    }
    assert (scheduler._quantiles() == (["worst"], ["no episode yet"])) == lab.has_fault("pbt_ranking")
    safe_config()
    assert scheduler._quantiles() == (["worst"], ["best"])


class ForgetsAll(make_multi_agent(Chase)):
    def step(self, actions):
        if not actions:
            return ({}, {}, *[{"__all__": False}] * (1 + USES_GYMNASIUM), {})
        *step, info = super().step(actions)
        for flags in step[2:]:
            flags["__all__"] = False
        return (*step, info)


def test_episode_whose_all_is_never_true_is_named(build, warnings):
    safe_config()
    lab.train(build(lab.config(env=ForgetsAll, train_batch_size=1100, rollout_fragment_length=1100)), 1)
    assert sum("has not set '__all__'" in warning for warning in warnings()) == 1


@lab.since(2, 3)
@each_sampler
def test_ignored_horizon_is_named_once(build, warnings, stack):
    safe_config(disable=["env_api"])
    config = lab.config(stack=stack, env_config=long_episodes(-1)).update_from_dict({"horizon": 30})
    lab.train(build(config), 6)
    assert sum("ignores horizon=30" in warning for warning in warnings()) == 1


@lab.since(2, 2)
@each_sampler
def test_evaluation_whose_episode_never_ends_stops(build, monkeypatch, stack):
    monkeypatch.setattr(_endless, "_LONGEST_EVALUATION_EPISODE", 500)
    evaluation = {"evaluation_interval": 1, "evaluation_duration": 1, "evaluation_sample_timeout_s": 0.01}
    config = lab.config(stack=stack, env_config=long_episodes(-1), **evaluation)
    with pytest.raises(lab.Hung):
        lab.within(2, build(config).train)
    algorithm = build(safe_config(config))
    with pytest.raises(SafeRLlibError, match="evaluation worker 0, env 0, looks as if it will never end"):
        algorithm.train()
