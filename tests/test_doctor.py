import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from click.testing import CliRunner
from packaging.version import Version

from safe_rllib import cli
from safe_rllib.doctor import packages

import lab
from lab import each_sampler

pytestmark = pytest.mark.torch_only


def doctor(*arguments):
    finished = CliRunner().invoke(
        cli.main, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False
    )
    report = json.loads(finished.output[finished.output.index("{\n") :])
    assert finished.exit_code == bool(report["problems"])
    return report, " ".join(problem["what"] for problem in report["problems"])


@pytest.mark.slow
def test_working_environment_has_no_problems():
    report, problems = doctor()
    assert (report["packages"]["ray"], report["shims"]["supervision"], problems) == (
        ray.__version__,
        "applied",
        "",
    )


def test_it_works_when_ray_cannot_be_imported(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('no such symbol')")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "safe_rllib", "doctor"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert finished.returncode == 1
    assert ray.__version__ in finished.stdout
    assert "cannot be imported and guarded: ImportError: no such symbol" in finished.stdout


@pytest.mark.parametrize(
    ("versions", "command"),
    [
        ({"ray": "2.2.0", "numpy": "1.24.1", "torch": "1.12.1"}, "numpy<1.24"),
        ({"ray": "2.40.0", "tensorflow": "2.16.1"}, "tf-keras"),
        ({"ray": "2.60.1", "tensorflow": "2.22.1", "numpy": "2.6.0", "torch": "2.16.0"}, "numpy<2.6"),
        ({"ray": "2.40.0"}, "torch"),
    ],
)
def test_broken_combination_comes_with_its_command(versions, command):
    [problem] = packages.broken_combinations({name: Version(own) for name, own in versions.items()})
    assert command in problem.remedy


@each_sampler
def test_checkpoint_with_nan_weights_or_a_cut_file(build, tmp_path, stack):
    def folder(name):
        saved = Path(lab.save(algorithm, tmp_path / name))
        return saved if saved.is_dir() else saved.parent

    algorithm = build(lab.config(stack=stack))
    algorithm.train()
    assert doctor(folder("healthy"))[1] == ""
    name, parameter = next(lab.network(algorithm).named_parameters())
    parameter.data.fill_(float("nan"))
    spoiled = folder("spoiled")
    assert f"{name} is not finite" in doctor(spoiled)[1]
    path = next(path for pattern in ("algorithm_state.pkl", "checkpoint-1") for path in spoiled.glob(pattern))
    path.write_bytes(path.read_bytes()[:99])
    assert f"{path.name} is cut short" in doctor(spoiled)[1]


def test_log_with_known_messages(tmp_path):
    log = tmp_path / "run.log"
    log.write_bytes(b"fine \xff\n")
    assert doctor(log)[1] == ""
    log.write_text(
        "fine\n" + "ValueError: Could not find key 'grad_gnorm' in some input_trees\n" * 2 + "KeyError: 'obs'"
    )
    report, problems = doctor(log)
    assert len(report["problems"]) == 2
    assert "Line 2 has" in problems
    assert "workers were dead or slow" in problems
