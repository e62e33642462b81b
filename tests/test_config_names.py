"""Settings under the names of any release."""

import inspect

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.impala import ImpalaConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig

from safe_rllib import SafeRLlibError, safe_config, uninstall
from safe_rllib.core import releases
from safe_rllib.shims.api import _renames, _spelling

import lab
from lab import RAY, Chase, since

pytestmark = pytest.mark.torch_only

ROWS = [row for row in _renames.RENAMES if min(row) <= RAY]
SMALL = {"env": Chase, "framework": "torch", "train_batch_size": 100, "rollout_fragment_length": 50}


def config_with(attribute):
    return next(config for config in (PPOConfig(), ImpalaConfig()) if attribute in vars(config))


def keywords(config, method):
    """Those that the method takes and has not deprecated."""
    methods = [vars(kind)[method] for kind in type(config).__mro__ if method in vars(kind)]
    parameters = [p for own in methods for p in inspect.signature(own).parameters.values()]
    return {p.name for p in parameters if not _spelling.is_stub(p.default)}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: releases.current(row))
def test_table_agrees_with_this_releases_signatures(row):
    name = _spelling.parse(releases.current(row))
    config = config_with(name.attribute)
    assert not _spelling.is_stub(vars(config)[name.attribute])
    assert name.keyword in keywords(config, name.method) or name.keyword == "ignore_worker_failures"


def test_gaps_switches_and_methods_agree_with_this_release():
    config = PPOConfig()
    for method, first in _renames.ADDED_METHODS.items():
        assert hasattr(AlgorithmConfig, method) == (first <= RAY)
    for name in _spelling.switches():
        assert name.keyword in keywords(config, name.method)
        assert name.attribute in vars(config)
    methods = [name for name in vars(AlgorithmConfig) if inspect.isfunction(vars(AlgorithmConfig)[name])]
    live = {word for own in (config, ImpalaConfig()) for method in methods for word in keywords(own, method)}
    lacking = {name for name, gap in _renames.GAPS.items() if gap.since <= RAY < gap.before}
    # These are still taken, but no longer do anything.
    assert lacking & live <= {"vf_share_layers", "vtrace_drop_last_ts", "_disable_execution_plan_api"}


def test_every_spelling_sets_the_same_attribute_by_keyword_attribute_and_key():
    safe_config()
    for row in ROWS:
        own = _spelling.parse(releases.current(row))
        for spelling in row.values():
            if _spelling.names()[_spelling.parse(spelling).keyword] != own:
                continue  # An earlier row has this name too.
            name, method = _spelling.parse(spelling), spelling.partition(".")[0]
            is_dict = isinstance(vars(config_with(own.attribute))[own.attribute], dict)
            value = {"probe": 3} if is_dict else 3
            config = getattr(config_with(own.attribute), method)(**{name.keyword: value})
            stored = vars(config)[own.attribute]
            assert (stored["probe"] if is_dict else stored) == 3, spelling
            if not own.attribute.startswith("_"):
                config = config_with(own.attribute)
                setattr(config, name.attribute, value)
                assert vars(config)[own.attribute] == getattr(config, name.attribute) == value, spelling
                assert _spelling.translate({name.attribute: value}, vars(config)).popitem()[1] == value


def test_uninstall_leaves_the_config_class_as_it_was():
    before = dict(vars(AlgorithmConfig)), dict(vars(PPOConfig))
    safe_config()
    uninstall()
    assert (dict(vars(AlgorithmConfig)), dict(vars(PPOConfig))) == before


def epochs_and_minibatch(algorithm):
    own = algorithm.config if RAY < (2, 2) else vars(algorithm.config)
    return tuple(own[_spelling.names()[name].attribute] for name in ("num_epochs", "minibatch_size"))


OLD_NAMES = {"num_workers": 0, "num_sgd_iter": 2, "sgd_minibatch_size": 50}
NEW_NAMES = {"num_env_runners": 0, "num_epochs": 2, "minibatch_size": 50}


@pytest.mark.parametrize("names", [OLD_NAMES, NEW_NAMES])
def test_dict_keys_take_effect_and_each_translation_is_said_once(build, names, warnings):
    _spelling.say_once.cache_clear()
    safe_config()
    assert [epochs_and_minibatch(build({**SMALL, **names}, PPO)) for _ in range(2)] == [(2, 50)] * 2
    is_foreign = (names is OLD_NAMES) == (RAY >= (2, 38))
    assert sum("num_sgd_iter" in message for message in warnings()) == is_foreign


@lab.proves("config_names")
def test_key_of_another_release_is_lost_only_on_stock(build):
    own, foreign = (NEW_NAMES, "num_sgd_iter") if RAY >= (2, 38) else (OLD_NAMES, "num_epochs")
    config = {**SMALL, **{key: value for key, value in own.items() if value != 2}, foreign: 2}
    with pytest.raises(Exception, match=r"Unknown config parameter|\(30, 50\)"):
        assert epochs_and_minibatch(build(config, PPO)) == (2, 50)
    safe_config()
    assert epochs_and_minibatch(build(config, PPO)) == (2, 50)


def test_copy_of_the_defaults_may_be_changed_under_either_name(build):
    safe_config()
    for names in (OLD_NAMES, NEW_NAMES):
        assert epochs_and_minibatch(build({**PPOConfig().to_dict(), **SMALL, **names}, PPO)) == (2, 50)


@since(2, 38)
def test_attribute_that_was_set_before_safe_config(build):
    config = PPOConfig().update_from_dict({**SMALL, **OLD_NAMES})
    assert epochs_and_minibatch(build(safe_config(config))) == (2, 50)


def test_two_names_with_different_values_are_an_error(build):
    safe_config()
    with pytest.raises(SafeRLlibError, match="one setting under two names"):
        PPOConfig().training(num_sgd_iter=2, num_epochs=3)
    with pytest.raises(SafeRLlibError, match="one setting under two names"):
        build({**SMALL, "num_sgd_iter": 2, "num_epochs": 3}, PPO)
    assert PPOConfig().training(num_sgd_iter=2, num_epochs=2).num_epochs == 2


@since(2, 3)
def test_removed_setting_raises_with_what_to_write_unless_it_is_harmless(build):
    safe_config()
    PPOConfig().rollouts(soft_horizon=False)
    with pytest.raises(SafeRLlibError, match="truncated=True"):
        PPOConfig().rollouts(no_done_at_end=True)
    with pytest.raises(SafeRLlibError, match="truncated=True"):
        build({**SMALL, "no_done_at_end": True}, PPO)


def test_misspelt_keyword_names_the_nearest():
    safe_config()
    with pytest.raises(SafeRLlibError, match="Did you mean `train_batch_size`"):
        PPOConfig().training(train_bach_size=1)


@since(2, 2)
def test_misspelt_key_raises_and_a_key_of_ones_own_is_kept(build, warnings):
    safe_config()
    with pytest.raises(SafeRLlibError, match="Did you mean `train_batch_size`"):
        build({**SMALL, **NEW_NAMES, "train_bach_size": 1}, PPO)
    assert build({**SMALL, **NEW_NAMES, "opponent": "random"}, PPO).config["opponent"] == "random"
    assert any("no setting `opponent`" in message for message in warnings())


@pytest.mark.slow
def test_tune_stops_on_the_names_of_any_release(local_ray, tmp_path):
    safe_config()
    stops = [{"timesteps_total": 200}, {"env_runners/episode_return_mean": -99}]
    names = {**(OLD_NAMES if RAY >= (2, 38) else NEW_NAMES), "num_env_runners": 0}
    analysis = tune.run(
        PPO,
        config={**SMALL, **names},
        stop={"training_iteration": 4, **stops[RAY < (2, 24)]},
        metric="episode_reward_mean",
        mode="max",
        verbose=0,
    )
    assert analysis.best_result["training_iteration"] == (1 if RAY < (2, 24) else 2)
