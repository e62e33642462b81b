"""Imports, results and `safe-rllib run`."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from ray.rllib.algorithms.appo import APPO
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo import PPO

from safe_rllib import SafeRLlibError, safe_config, uninstall

import lab
from lab import RAY, each_sampler, since

pytestmark = pytest.mark.torch_only

EXAMPLES = Path(__file__).parent.parent / "examples"


@lab.proves("imports")
def test_names_that_only_moved_resolve():
    with pytest.raises((ImportError, DeprecationWarning, ValueError)):
        importlib.import_module("ray.rllib.agents.dqn")
        importlib.import_module("ray.rllib.callbacks.callbacks")
    safe_config()
    from ray.rllib.agents import ppo
    from ray.rllib.agents.callbacks import DefaultCallbacks as OldCallbacks
    from ray.rllib.agents.dqn import DQNTrainer
    from ray.rllib.agents.ppo import DEFAULT_CONFIG, APPOTrainer, PPOTrainer
    from ray.rllib.agents.trainer import Trainer
    from ray.rllib.algorithms.impala import IMPALAConfig, ImpalaConfig
    from ray.rllib.callbacks.callbacks import RLlibCallback
    from ray.rllib.evaluation import Episode
    from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN

    assert (PPOTrainer, ppo.PPOTrainer, APPOTrainer, IMPALAConfig) == (PPO, PPO, APPO, ImpalaConfig)
    assert issubclass(PPO, Trainer) and DQNTrainer is lab.algorithm_class("DQN")
    assert OldCallbacks is RLlibCallback is DefaultCallbacks
    assert "Episode" in Episode.__name__
    assert ENV_RUNNER_RESULTS.startswith("env_runner") and EPISODE_RETURN_MEAN == "episode_return_mean"
    assert DEFAULT_CONFIG["train_batch_size"] == 4000


@since(2, 4)
def test_supplied_modules_go_with_uninstall_and_others_stay_missing():
    safe_config()
    importlib.import_module("ray.rllib.agents.ppo.ppo")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("ray.rllib.agents.nonsense")
    uninstall()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("ray.rllib.agents.ppo")


@since(2, 9)
@pytest.mark.parametrize("package", ["agents", "algorithms"] if RAY >= (2, 11) else ["agents"])
def test_removed_algorithm_names_its_last_release(package):
    safe_config()
    with pytest.raises(SafeRLlibError, match=r"last release with it is 2\.8"):
        importlib.import_module(f"ray.rllib.{package}.a3c")


@lab.proves("result_keys")
@each_sampler
def test_results_have_both_spellings(build, stack):
    config = lab.config(stack=stack, evaluation_interval=1, evaluation_duration=1)
    assert not {"episode_reward_mean", "env_runners", "learners"} <= set(build(config).train())
    safe_config()
    algorithm = build(config)
    result = lab.train(algorithm, 2)
    from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

    assert result[ENV_RUNNER_RESULTS]["episode_return_mean"] == result["episode_reward_mean"]
    assert result["timesteps_total"] == result["num_env_steps_sampled_lifetime"] == 200
    assert result["episodes_total"] == result["env_runners"]["num_episodes_lifetime"] == 20
    for metrics in (result, result["evaluation"], algorithm.evaluate(), algorithm.evaluate()["evaluation"]):
        assert metrics["episode_reward_mean"] == metrics["env_runners"]["episode_return_mean"] < 0
        assert metrics["episode_len_mean"] == metrics["env_runners"]["episode_len_mean"] == 10
    old, new = (
        result["info"]["learner"]["default_policy"]["learner_stats"],
        result["learners"]["default_policy"],
    )
    assert old["kl"] == new["mean_kl_loss"]


def run(*arguments):
    command = [sys.executable, "-m", "safe_rllib", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def test_run_gives_a_script_what_python_would(tmp_path):
    (tmp_path / "sibling.py").write_text("CODE = 7")
    script = tmp_path / "script.py"
    script.write_text(
        "import json, sys, sibling\n"
        "print(json.dumps([sys.argv, __name__, sys.modules['__main__'].__file__, 'ray' in sys.modules]))\n"
        "sys.exit(sibling.CODE)"
    )
    finished = run(script, "--help", "--", "-x")
    assert json.loads(finished.stdout) == [
        [str(script), "--help", "--", "-x"],
        "__main__",
        str(script),
        False,
    ]
    assert finished.returncode == 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["written_in_2022.py", "written_today.py"])
def test_example_runs_unchanged_and_its_settings_take_effect(name):
    finished = run(EXAMPLES / name)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout.splitlines()[-1])
    assert report.pop("return") > 7  # Acting at random earns 5 of 10.
    assert report == {"episode length": 10, "steps": 2000, "widths": [1, 2, 24], "actions": [0, 1]}
