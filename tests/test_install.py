"""`safe_config()`, its options, `status()` and `uninstall()`."""

import collections
import copy
import json
import pickle
import subprocess
import sys

import pytest
import yaml
from ray.rllib.utils.annotations import Deprecated

from safe_rllib import SafeRLlibError, safe_config, status, uninstall
from safe_rllib.core import carrier, frameworks, releases
from safe_rllib.core.options import Options
from safe_rllib.core.registry import Registry
from safe_rllib.core.shim import Shim, Target
from safe_rllib.demo.toy import RAY
from safe_rllib.shims import MODULES, ORDER, SHIMS

import lab

torch_only = pytest.mark.torch_only


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


@torch_only
def test_bare_import_loads_no_framework():
    loaded = python("import sys, safe_rllib, safe_rllib.cli; print(*sys.modules)").split()
    assert not {"ray", "torch", "tensorflow"} & set(loaded)


@torch_only
@pytest.mark.slow
def test_auto_switches_the_guards_on_and_loads_no_more_frameworks_than_rllib():
    code = "import sys, safe_rllib.auto\n"
    code += "print(safe_rllib.status()['stats_merge'].state, 'tensorflow' in sys.modules)"
    assert python(code).split()[-2:] == ["applied", "False"]


@pytest.mark.slow
@pytest.mark.skipif(lab.TORCH, reason="needs TensorFlow to be installed")
def test_loads_no_framework_that_rllib_has_not():
    code = "import sys, ray.rllib.algorithms.ppo; before = set(sys.modules); import safe_rllib.auto\n"
    loaded = python(code + "print(*set(sys.modules) - before)").split()
    assert "safe_rllib.auto" in loaded
    assert not {"torch", "tensorflow", "keras", "tf_keras", "tensorflow_probability"} & set(loaded)


def test_each_correction_is_logged_once(caplog):
    caplog.set_level("INFO", logger="safe_rllib")
    safe_config(disable=["weight_snapshots"])
    safe_config(disable=["weight_snapshots"])
    logged = [message.split("'")[1] for message in caplog.messages if message.startswith("The correction")]
    assert logged == [shim.name for shim in SHIMS if shim.corrects and status()[shim.name].state == "applied"]
    assert "observation_copies" in logged


def test_status_follows_the_release_and_the_options():
    assert {s.state for s in status().values()} == {"disabled"}
    safe_config(disable=["kl_coeff"])
    states = {name: s.state for name, s in status().items()}
    assert states["kl_coeff"] == "disabled"
    assert states["stats_merge"] == "applied"
    assert states["torch_learner_gradients"] == ("applied" if RAY >= (2, 4) else "not needed")
    assert states["tf_graph_gradients"] == ("not needed" if lab.TORCH else "applied")
    assert all(s.reason for s in status().values())


def test_install_is_idempotent_and_uninstall_restores_every_function():
    from safe_rllib.shims import SHIMS

    targets = [t for shim in SHIMS for t in shim.targets if t.is_in(RAY) and frameworks.is_loaded(t.needs)]

    def codes():
        return [target.find().__code__ for target in targets]

    stock = codes()
    safe_config()
    patched = codes()
    safe_config()
    assert all(once is twice is not original for once, twice, original in zip(patched, codes(), stock))
    uninstall()
    assert codes() == stock


@torch_only
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stirct": True}, "Did you mean 'strict'"),
        ({"strict": "yes"}, "True or False"),
        ({"patience": 0}, "1 or more"),
        ({"patience": True}, "whole number"),
        ({"disable": "kl_coeff"}, "a list of shim names"),
        ({"disable": ["stat_merge"]}, "Did you mean 'stats_merge'"),
        ({"disable": ["supervision"]}, "Unknown shim to disable"),
        ({"config": "PPO"}, "AlgorithmConfig or a config dict"),
    ],
)
def test_bad_options_are_named_and_change_nothing(arguments, message):
    with pytest.raises(SafeRLlibError, match=message) as caught:
        safe_config(**arguments)
    assert {s.state for s in status().values()} == {"disabled"}
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@torch_only
def test_options_belong_to_their_config(build):
    safe_config(strict=True)
    fault = lab.BadRewards(on=True)
    lenient = lab.config(fault=fault)
    assert safe_config(lenient, strict=False) is lenient
    lenient.python_environment(extra_python_environs_for_worker={"MINE": "1"})
    safe_config()
    algorithms = build(lenient), build(lab.config(fault=fault))
    assert algorithms[0].config["extra_python_environs_for_worker"]["MINE"] == "1"
    assert lab.skipped(algorithms[0].train()) > 0
    with pytest.raises(SafeRLlibError, match="strict"):
        algorithms[1].train()


@torch_only
def test_disabling_for_one_config_leaves_the_others_guarded(build):
    fault = lab.BadRewards(on=True)
    exposed = build(safe_config(lab.config(fault=fault), disable=["env_values", "torch_policy_gradients"]))
    assert lab.skipped(build(lab.config(fault=fault)).train()) > 0
    with pytest.raises(Exception, match=r"Expected parameter loc"):
        exposed.train()


@torch_only
def test_dict_config(build):
    config = lab.config(fault=lab.BadRewards(on=True))
    settings = safe_config(config.to_dict(), strict=True)
    with pytest.raises(SafeRLlibError, match="strict"):
        build(settings, config.algo_class).train()


@torch_only
def test_defaults_do_not_stick_to_the_users_config(build):
    safe_config(strict=True)
    config = lab.config()
    build(config)
    assert config.extra_python_environs_for_worker == {}


def test_algorithm_built_before_the_call_is_guarded_or_says_that_it_is_not(build, warnings):
    algorithm = build(lab.config(fault=lab.BadRewards(on=lab.TORCH)))
    safe_config()
    result = lab.train(algorithm, 2)
    if lab.TORCH:
        assert lab.skipped(result) > 0
    else:
        assert "safe_rllib" not in result
        assert ["built before safe_config()" in warning for warning in warnings()] == [True]


@torch_only
def test_carrier_passes_for_a_string():
    variables = safe_config({}, patience=3)[carrier.SETTING]
    plain = {carrier.VARIABLE: '{"patience": 3}'}
    assert yaml.safe_load(yaml.safe_dump(variables)) == json.loads(json.dumps(variables)) == plain
    uninstall()
    assert copy.deepcopy(variables) == plain
    assert status()["stats_merge"].state == "disabled"
    assert pickle.loads(pickle.dumps(variables)) == plain
    assert status()["stats_merge"].state == "applied"


def double(value):
    return 2 * value


def shims(second_target):
    negate = Target(f"{__name__}:double", lambda wrapped, _, args, kwargs: -wrapped(**kwargs))
    return [Shim("whole", "", (negate,)), Shim("broken", "", (negate, second_target))]


class Old:
    @Deprecated(error=False)
    def triple(self, value):
        return 3 * value


@torch_only
def test_target_behind_a_decorator_that_hides_its_parameters():
    assert Target(f"{__name__}:Old.triple", None, ("value",)).find().__qualname__ == "Old.triple"


BROKEN_TARGETS = pytest.mark.parametrize(
    "target", [Target(f"{__name__}:gone", None), Target(f"{__name__}:double", None, ("renamed",))]
)


@torch_only
@BROKEN_TARGETS
def test_missing_target_raises_and_nothing_is_patched(target):
    registry = Registry(shims(target))
    with pytest.raises(SafeRLlibError, match=r"'broken' cannot be applied.*disable=\['broken'\]"):
        registry.install(Options())
    assert double(1) == 2
    registry.install(Options(disable=["broken"]))
    assert double(1) == -2
    registry.uninstall()


@torch_only
@BROKEN_TARGETS
def test_on_an_untested_release_the_rest_is_applied_with_one_warning(target, monkeypatch, warnings):
    monkeypatch.setattr(releases, "NEWEST_TESTED", (1, 0))
    registry = Registry(shims(target))
    registry.install(Options())
    registry.install(Options())
    assert double(1) == -2
    assert [s.state for s in registry.status().values()] == ["applied", "failed"]
    assert ["broken" in warning for warning in warnings()] == [True]
    registry.uninstall()


@torch_only
def test_every_shim_that_shares_a_function_has_a_place_in_the_order():
    wrappers = collections.defaultdict(set)
    for shim in SHIMS:
        for target in shim.targets:
            wrappers[target.path].add(shim.name)
    assert {name for names in wrappers.values() if len(names) > 1 for name in names} == set(ORDER)
    assert all(module.__name__.endswith(f".{module.SHIM.name}") for module in MODULES)
